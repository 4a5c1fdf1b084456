"""Reads other tools' weights, and turns them into our dictionary that has the same codes and reconstructions."""

import dataclasses
import importlib.util
import io
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.listing import listed
from bsf_jax.formats.normalization import UNCHANGED
from bsf_jax.formats.site import Site
from bsf_jax.kinds import KINDS

Tensors = dict[str, np.ndarray]

# Each term of an autoencoder, and the names that the tools give it. The codes before selection are
# encoder @ (x - offset) + bias. The reconstruction is codes @ decoder + offset.
_NAMES = {
    "encoder": ("W_enc", "w_enc", "encoder.weight"),
    "bias": ("b_enc", "encoder.bias", "b_mag", "mag_bias"),
    "decoder": ("W_dec", "w_dec", "decoder.weight"),
    "offset": ("b_dec", "bias", "decoder.bias", "decoder_bias"),
    "threshold": ("threshold", "topk_threshold"),
    "gate_bias": ("b_gate", "gate_bias"),
    "log_factor": ("r_mag",),
}
_TRANSPOSED = ("W_enc", "w_enc", "decoder.weight")  # these are [d, latents]


def read_weights(path: Path) -> Tensors:
    """Returns the tensors of a file from safetensors, NumPy or `torch.save`. No code that it holds is run."""
    if path.suffix == ".safetensors":
        import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)

        return {name: tensor.astype(np.float32, copy=False) for name, tensor in files.read_tensors(path).items()}
    content = io.BytesIO(files.read_bytes(path))  # first, so that a read that fails is not called a bad file
    if path.suffix == ".npz":
        try:
            return dict(np.load(content, allow_pickle=False))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise BsfError(f"{path} is damaged, or holds more than arrays: {error}") from None
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"Reading {path} needs PyTorch: install bsf-jax with its `torch` extra.")

    import torch

    try:
        state = torch.load(content, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # it refuses, or fails, in many ways
        raise BsfError(f"{path} is not a state dict of tensors alone. Other pickles are never loaded.") from None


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
    tensors: Tensors,
    *,
    block_size: int = 1,
    k: int | None = None,
    site: Site | None = None,
    config: Any = None,
    subtracts_offset: bool = True,
    has_unit_decoder: bool = False,
) -> DictionaryRecord:
    """Returns our dictionary that has the same codes and reconstructions as another tool's SAE or BSF.

    Args:
        kind: Our kind that selects as it does.
        tensors: Its weights, under the tool's own names. The offset and the threshold are zero if they are missing.
        block_size: How many neighbouring latents make a block.
        k: How many blocks a token uses, unless thresholds decide.
        site: Where it reads, if that is known.
        config: The tool's config, to keep with the dictionary.
        subtracts_offset: False if its encoder reads x itself.
        has_unit_decoder: True if the tool moves each block's norm from the decoder into the encoder, as it loads them.
    """
    terms = {
        term: np.asarray(tensors[name].T if name in _TRANSPOSED else tensors[name], np.float32, order="C")
        for term, names in _NAMES.items()
        for name in names
        if name in tensors
    }
    encoder, bias, decoder = terms["encoder"], terms["bias"], terms["decoder"]
    offset = terms.get("offset", np.zeros(decoder.shape[1:], np.float32))
    threshold = terms.get("threshold", np.zeros((), np.float32))  # a ReLU is a JumpReLU with a threshold of zero
    shapes = [array.shape for array in (encoder, bias, decoder, offset)]
    fitting_shapes = [decoder.shape, decoder.shape[:1], decoder.shape, decoder.shape[1:]]
    if decoder.ndim != 2 or shapes != fitting_shapes or len(decoder) % block_size:
        raise BsfError(f"The weights' shapes, {shapes}, are not those of an autoencoder with blocks of {block_size}.")
    num_blocks = len(decoder) // block_size

    if "gate_bias" in terms:
        # With p = encoder @ x, a gated latent is active if p + gate_bias > 0, and its code is relu(factor * p + bias).
        # The gate and the code read one direction, so the gate is a threshold.
        factor = np.exp(terms["log_factor"])
        encoder = encoder * factor[:, None]
        threshold = bias - terms["gate_bias"] * factor
    if has_unit_decoder:
        norms = np.linalg.norm(decoder.reshape(num_blocks, -1), axis=1).repeat(block_size).clip(1e-12)
        encoder = encoder * norms[:, None]
        bias = bias * norms
        decoder = decoder / norms[:, None]
    if not subtracts_offset:  # ours always subtracts it, so the bias puts it back
        bias = bias + np.einsum("ld,d->l", encoder, offset, dtype=np.float64).astype(np.float32)
    if threshold.size == 1:  # shared by all the blocks
        threshold = threshold.repeat(num_blocks)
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
        threshold=threshold.clip(min=0) if KINDS[kind].rule.cut == "threshold" else None,
    )


def with_centred_input(record: DictionaryRecord) -> DictionaryRecord:
    """Returns a dictionary that first subtracts from each activation the mean of its own d entries."""
    if record.encoder is None or record.bias is None:
        raise BsfError("A Grassmannian dictionary cannot centre its input.")
    mean, scale, _ = record.normalization
    row_sums = record.encoder.sum(-1)
    bias = record.bias - record.gain[:, None] * row_sums * scale * mean.mean()
    return dataclasses.replace(record, encoder=record.encoder - row_sums[..., None] / len(mean), bias=bias)
