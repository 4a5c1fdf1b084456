"""What the readers of other tools' dictionaries share."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site

UNCHANGED = Normalization(np.float32(0), np.float32(1), np.float32(np.inf))


class Hints(NamedTuple):
    """What some files leave unsaid."""

    model: str | None = None
    layer: int | None = None
    centred: bool = False  # it was trained on activations that TransformerLens had centred
    k: int | None = None
    block_size: int | None = None
    normalization: Normalization | None = None


def untied(
    kind: str,
    encoder: Float[np.ndarray, "latents d"],
    bias: Float[np.ndarray, " latents"],
    decoder: Float[np.ndarray, "latents d"],
    offset: Float[np.ndarray, " d"],
    *,
    subtracts_offset: bool,
    block_size: int = 1,
    k: int | None = None,
    threshold: Float[np.ndarray, " G"] | None = None,
    site: Site | None = None,
    config: Any = None,
) -> DictionaryRecord:
    """From the usual terms of an SAE. Ours always takes the offset off the input, so the bias may put it back."""
    encoder, bias, decoder, offset = (np.ascontiguousarray(a, np.float32) for a in (encoder, bias, decoder, offset))
    fits = decoder.ndim == 2 and (encoder.shape, (*bias.shape, *offset.shape)) == (decoder.shape, decoder.shape)
    if not fits or len(decoder) % block_size:
        shapes = [a.shape for a in (encoder, bias, decoder, offset)]
        raise BsfError(f"The weights' shapes, {shapes}, are not those of an autoencoder with blocks of {block_size}.")
    if not subtracts_offset:
        bias = bias + np.einsum("ld,d->l", encoder, offset, dtype=np.float64).astype(np.float32)
    shape = len(decoder) // block_size, block_size, len(offset)
    return DictionaryRecord(
        *(decoder.reshape(shape), np.ones(shape[0], np.float32), UNCHANGED._replace(mean=offset), k, site),
        config=config or {},
        metrics={},
        kind=kind,
        encoder=encoder.reshape(shape),
        bias=bias.reshape(shape[:2]),
        threshold=None if threshold is None else np.maximum(threshold, 0).astype(np.float32),
    )


def centring(record: DictionaryRecord) -> DictionaryRecord:
    """The dictionary that first takes the mean of its own entries off each activation."""
    if record.encoder is None or record.bias is None:
        raise BsfError("A Grassmannian dictionary cannot centre its input.")
    sums, (mean, scale, _) = record.encoder.sum(-1), record.normalization
    bias = record.bias - record.gain[:, None] * sums * scale * mean.mean()
    return dataclasses.replace(record, encoder=record.encoder - sums[..., None] / len(mean), bias=bias)


def not_the_residual(hook: str) -> BsfError:
    return BsfError(f"The dictionary reads {hook}. Only the residual stream that leaves a block is supported.")
