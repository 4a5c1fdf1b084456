"""SAELens's folders, in both directions."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.importers.common import centring, check_tensors, untied
from bsf_jax.formats.importers.saelens_config import read_config

WEIGHTS, CONFIG = "sae_weights.safetensors", "cfg.json"
_VERSION = "6.61.5"  # SAELens reads a config that names none as one from before its version 6
_ARCHITECTURES = {
    "grassmannian": "topk_bsf",
    "vanilla": "topk_bsf",
    "group_lasso": "jumprelu_bsf",
    "sae": "topk",
    "jumprelu_sae": "jumprelu",
}
_KINDS = {theirs: ours for ours, theirs in _ARCHITECTURES.items()}
_KINDS |= {"abstopk": "vanilla", "standard": "jumprelu_sae", "gated": "jumprelu_sae"}
_DECODER_FACTORS = {"scaling_factor", "finetuning_scaling_factor"}


def write(folder: Path, record: DictionaryRecord) -> None:
    """Writes a folder that SAELens loads. The centring and scaling go into the weights, so it takes raw activations."""
    if record.kind not in _ARCHITECTURES:
        raise BsfError(f"SAELens has no architecture that encodes as a {record.kind} dictionary does.")
    (num_blocks, size, width), (mean, scale, _), site = record.frames.shape, record.normalization, record.site
    tensors = {
        "W_enc": (scale * record.gain[:, None, None] * record.encoder_rows).reshape(-1, width).T,
        "b_enc": np.zeros(num_blocks * size) if record.bias is None else record.bias.ravel(),
        "W_dec": record.frames.reshape(-1, width) / scale,
        "b_dec": mean,
    }
    config = {"architecture": _ARCHITECTURES[record.kind], "d_in": width, "d_sae": num_blocks * size}
    config |= {"dtype": "float32", "device": "cpu", "apply_b_dec_to_input": True, "normalize_activations": "none"}
    if record.threshold is None:
        config |= {"k": record.k, "rescale_acts_by_decoder_norm": False}
    else:
        tensors["threshold"] = record.threshold
    if not record.traits.is_rectified:
        config["block_size"] = size
    metadata: dict[str, Any] = {"sae_lens_version": _VERSION, "sae_lens_training_version": None}
    if site:
        metadata |= {"model_name": site.model or None, "hook_name": f"blocks.{site.layer}.hook_resid_post"}
        metadata |= {"context_size": site.context_length or None, "prepend_bos": True, "exclude_special_tokens": True}
        metadata |= {"model_class_name": "TransformerBridge", "model_revision": site.revision}
    paths.make_folder(folder)
    files.write_tensors(folder / WEIGHTS, {name: np.asarray(value, np.float32) for name, value in tensors.items()})
    files.write_json(folder / CONFIG, config | {"metadata": metadata})


def read(path: Path) -> DictionaryRecord:
    """Reads an SAE or a BSF from its file of weights, and the config beside it."""
    config = read_config(path.with_name(CONFIG), _KINDS)
    tensors = files.read_floats(path)
    encoder, bias, threshold = _encoder(path, config.architecture, tensors)
    decoder = tensors["W_dec"]
    for name in tensors.keys() & _DECODER_FACTORS:
        decoder = decoder * tensors[name][:, None]
    if config.rescales_by_decoder_norm:
        blocks = decoder.reshape(len(decoder) // config.block_size, -1)
        norms = np.linalg.norm(blocks, axis=1).repeat(config.block_size).clip(1e-12)
        encoder = encoder * norms[:, None]
        bias = bias * norms
        decoder = decoder / norms[:, None]
    record = untied(
        *(_KINDS[config.architecture], encoder, bias, decoder, tensors["b_dec"]),
        subtracts_offset=config.subtracts_offset,
        block_size=config.block_size,
        k=config.k,
        threshold=threshold,
        site=config.site,
        config={"saelens": config.as_written},
    )
    scale = np.float32(config.input_scale)
    normalization = record.normalization._replace(mean=record.normalization.mean / scale, scale=scale)
    record = dataclasses.replace(record, normalization=normalization)
    return centring(record) if config.is_centred else record


def _encoder(
    path: Path, architecture: str, tensors: dict[str, np.ndarray]
) -> tuple[Float[np.ndarray, "latents d"], Float[np.ndarray, " latents"], Float[np.ndarray, " G"] | None]:
    """The encoder's rows, its bias, and its thresholds if it has any."""
    if architecture == "gated":
        own = ["b_gate", "b_mag", "r_mag"]
    elif architecture.startswith("jumprelu"):
        own = ["b_enc", "log_threshold" if "log_threshold" in tensors else "threshold"]
    else:
        own = ["b_enc"]
    check_tensors(path, tensors, ["W_enc", "W_dec", "b_dec", *own], _DECODER_FACTORS)
    rows = tensors["W_enc"].T
    if architecture == "gated":  # its gate and its magnitude read one direction, so the gate is a threshold
        growth = np.exp(tensors["r_mag"])
        return rows * growth[:, None], tensors["b_mag"], tensors["b_mag"] - tensors["b_gate"] * growth
    if architecture == "standard":
        return rows, tensors["b_enc"], np.zeros_like(tensors["b_enc"])
    if "log_threshold" in tensors:
        return rows, tensors["b_enc"], np.exp(tensors["log_threshold"])
    return rows, tensors["b_enc"], tensors.get("threshold")
