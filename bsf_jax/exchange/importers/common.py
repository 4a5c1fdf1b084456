"""What the readers of other tools' dictionaries share."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.listing import listed
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site

UNCHANGED = Normalization(mean=np.float32(0), scale=np.float32(1), max_norm=np.float32(np.inf))


class Hints(NamedTuple):
    """What the user says about a dictionary whose files do not say it."""

    model: str | None = None
    layer: int | None = None
    site: str | None = None  # one of `SITE_KINDS`
    centred: bool = False  # it was trained on activations that TransformerLens had centred
    k: int | None = None
    block_size: int | None = None
    normalization: Normalization | None = None


class Autoencoder(NamedTuple):
    """The weights of an SAE or a BSF, as most tools have them.

    The codes before selection are encoder @ (x - offset) + bias. The reconstruction is codes @ decoder + offset.
    """

    encoder: Float[np.ndarray, "latents d"]
    bias: Float[np.ndarray, " latents"]
    decoder: Float[np.ndarray, "latents d"]
    offset: Float[np.ndarray, " d"]
    threshold: Float[np.ndarray, " G"] | None = None
    subtracts_offset: bool = True  # if False, the encoder reads x itself


def check_tensors(
    path: Path, tensors: Collection[str], needed: Collection[str], optional: Collection[str] = ()
) -> None:
    """Refuses a file that lacks a tensor, or has one that we would ignore: that one may change the codes."""
    if unknown := set(tensors) - {*needed, *optional}:
        raise BsfError(f"{path} has tensors that are not understood: {listed(sorted(unknown))}.")
    if missing := set(needed) - set(tensors):
        raise BsfError(f"{path} lacks the tensors {listed(sorted(missing))}.")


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


def to_record(
    kind: str,
    weights: Autoencoder,
    *,
    block_size: int = 1,
    k: int | None = None,
    site: Site | None = None,
    config: Any = None,
) -> DictionaryRecord:
    """Returns our dictionary of this kind that has the same codes and reconstructions as the autoencoder."""
    encoder, bias, decoder, offset = (np.ascontiguousarray(array, np.float32) for array in weights[:4])
    shapes = [array.shape for array in (encoder, bias, decoder, offset)]
    fitting_shapes = [decoder.shape, decoder.shape[:1], decoder.shape, decoder.shape[1:]]
    if decoder.ndim != 2 or shapes != fitting_shapes or len(decoder) % block_size:
        raise BsfError(f"The weights' shapes, {shapes}, are not those of an autoencoder with blocks of {block_size}.")
    if not weights.subtracts_offset:  # ours always subtracts it, so the bias puts it back
        bias = bias + np.einsum("ld,d->l", encoder, offset, dtype=np.float64).astype(np.float32)
    num_blocks = len(decoder) // block_size
    return DictionaryRecord(
        frames=decoder.reshape(num_blocks, block_size, -1),
        gain=np.ones(num_blocks, np.float32),
        normalization=UNCHANGED._replace(mean=offset),
        k=k,
        site=site,
        config=config or {},
        metrics={},
        kind=kind,
        encoder=encoder.reshape(num_blocks, block_size, -1),
        bias=bias.reshape(num_blocks, block_size),
        threshold=None if weights.threshold is None else np.maximum(weights.threshold, 0).astype(np.float32),
    )


def from_gated(
    weights: Autoencoder, gate_bias: Float[np.ndarray, " latents"], log_factor: Float[np.ndarray, " latents"]
) -> Autoencoder:
    """Returns a gated SAE as a JumpReLU one. Its gate and magnitude read one direction, so the gate is a threshold.

    With p = encoder @ x, a latent is active if p + gate_bias > 0, and its code is relu(exp(log_factor) * p + bias).
    """
    factor = np.exp(log_factor)
    return weights._replace(encoder=weights.encoder * factor[:, None], threshold=weights.bias - gate_bias * factor)


def with_unit_decoder(weights: Autoencoder, block_size: int) -> Autoencoder:
    """Moves each block's norm from the decoder into the encoder. Thresholds are left as they are."""
    blocks = weights.decoder.reshape(len(weights.decoder) // block_size, -1)
    norms = np.linalg.norm(blocks, axis=1).repeat(block_size).clip(1e-12)
    return weights._replace(
        encoder=weights.encoder * norms[:, None],
        bias=weights.bias * norms,
        decoder=weights.decoder / norms[:, None],
    )


def with_centred_input(record: DictionaryRecord) -> DictionaryRecord:
    """Returns a dictionary that first subtracts from each activation the mean of its own d entries."""
    if record.encoder is None or record.bias is None:
        raise BsfError("A Grassmannian dictionary cannot centre its input.")
    mean, scale, _ = record.normalization
    row_sums = record.encoder.sum(-1)
    bias = record.bias - record.gain[:, None] * row_sums * scale * mean.mean()
    return dataclasses.replace(record, encoder=record.encoder - row_sums[..., None] / len(mean), bias=bias)
