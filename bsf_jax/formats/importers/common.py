"""What the readers of other tools' dictionaries share."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site

UNCHANGED = Normalization(np.float32(0), np.float32(1), np.float32(np.inf))
_BLOCK = re.compile(r"(?:(?:model|language_model|transformer|gpt_neox|decoder|backbone)\.)*(?:blocks|layers|h)\.(\d+)")


class Hints(NamedTuple):
    """What some files leave unsaid."""

    model: str | None = None
    layer: int | None = None
    is_residual: bool = False  # it reads the residual stream, and not an MLP's output or any other array of that width
    centred: bool = False  # it was trained on activations that TransformerLens had centred
    k: int | None = None
    block_size: int | None = None
    normalization: Normalization | None = None


def check_tensors(
    path: Path, tensors: Collection[str], needed: Collection[str], optional: Collection[str] = ()
) -> None:
    """Refuses a file that lacks a tensor, or has one that we would ignore: that one may change the codes."""
    if unknown := set(tensors) - {*needed, *optional}:
        raise BsfError(f"{path} has tensors that are not understood: {', '.join(sorted(unknown))}.")
    if missing := set(needed) - set(tensors):
        raise BsfError(f"{path} lacks the tensors {', '.join(sorted(missing))}.")


def check_options(path: Path, options: Any, known: Collection[str], supported: Mapping[str, Any] | None = None) -> None:
    """Refuses a config that sets an option that we would ignore. An option whose value is null is not set.

    Options in `known` may have any value. Those in `supported` may have only the value given there.
    """
    if not isinstance(options, dict):
        raise BsfError(f"{path} has {options!r:.40} where it should have a JSON object.")
    supported = supported or {}
    for name, value in options.items():
        if value is None or name in known:
            continue
        if name not in supported:
            raise BsfError(
                f"{path} has the option {name}={value!r}, which is not understood. "
                "If it changes neither the codes nor the activations that they come from, remove it from a copy."
            )
        if value != supported[name]:
            raise BsfError(f"{path} has {name}={value!r}, which is not supported.")


def block_of(module: str) -> int | None:
    """The number of the block that a module's name stands for, as 3 for `model.layers.3`. None for any other module."""
    found = _BLOCK.fullmatch(module)
    return int(found[1]) if found else None


def site_at(model: str | None, revision: str | None, layer: int, context_length: int | None) -> Site:
    """A site, from fields that a config may leave out. The main branch is what an empty revision means."""
    return Site(model or "", "" if revision in (None, "main") else str(revision), layer, context_length or 0)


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
    """The error for a dictionary that reads some other place in its model."""
    return BsfError(f"The dictionary reads {hook}. Only the residual stream that leaves a block is supported.")
