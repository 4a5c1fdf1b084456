"""SAELens's folders, in both directions."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.peers.common import Hints, centring, not_the_residual, untied
from bsf_jax.formats.site import Site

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
_TRANSFORMER_LENS_NAMES = {"gpt2": "openai-community/gpt2", "gpt2-small": "openai-community/gpt2"}


def write(folder: Path, record: DictionaryRecord) -> None:
    """The centring and scaling go into the weights, so SAELens takes raw activations."""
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


def read(path: Path, hints: Hints) -> DictionaryRecord:
    config, tensors = files.read_json(path.with_name(CONFIG)), files.read_floats(path)
    about = config | (config.get("metadata") or {})  # before version 6, it all lay at the top
    architecture, k = _architecture(config)
    if (normalization := config.get("normalize_activations")) not in (None, False, "none"):
        raise BsfError(
            f"{path} has normalize_activations={normalization!r}. Fold it into the weights in SAELens first."
        )
    size = config["block_size"] if architecture.endswith("_bsf") else 1
    encoder, decoder, threshold = tensors["W_enc"].T, tensors["W_dec"], tensors.get("threshold")
    if architecture == "gated":  # its gate and its magnitude read one direction, so the gate is a threshold
        growth, bias = np.exp(tensors["r_mag"]), tensors["b_mag"]
        encoder, threshold = encoder * growth[:, None], bias - tensors["b_gate"] * growth
    else:
        bias = tensors["b_enc"]
    if architecture == "standard":
        threshold = np.zeros_like(bias)
    for name in {"scaling_factor", "finetuning_scaling_factor"} & tensors.keys():
        decoder = decoder * tensors[name][:, None]
    if config.get("rescale_acts_by_decoder_norm"):
        norms = np.linalg.norm(decoder.reshape(len(decoder) // size, -1), axis=1).repeat(size).clip(1e-12)
        encoder, bias, decoder = encoder * norms[:, None], bias * norms, decoder / norms[:, None]
    record = untied(
        *(_KINDS[architecture], encoder, bias, decoder, tensors["b_dec"]),
        subtracts_offset=config.get("apply_b_dec_to_input", True),
        block_size=size,
        k=k,
        threshold=threshold,
        site=_site(about),
        config={"saelens": config},
    )
    is_centred = (about.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    return centring(record) if is_centred and not hints.centred else record


def _architecture(config: dict[str, Any]) -> tuple[str, int | None]:
    name, options = config.get("architecture", "standard"), config.get("activation_fn_kwargs") or {}
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if activation == "topk":
        name = "abstopk" if options.get("signed") else "topk"
    if name not in _KINDS or activation not in ("relu", "topk"):
        found = name if name not in _KINDS else activation
        raise BsfError(f"SAELens's {found!r} is not one of {', '.join(_KINDS)}.")
    return name, options.get("k", config.get("k")) if "topk" in name else None


def _site(about: dict[str, Any]) -> Site | None:
    if not (hook := about.get("hook_name") or about.get("hook_point")):
        return None
    found = re.fullmatch(r"(?:.*\.)?(?:blocks|layers|h)\.(\d+)(?:\.hook_(resid_post|out|resid_pre|in))?", hook)
    if not found or (layer := int(found[1]) - (found[2] in ("resid_pre", "in"))) < 0:
        raise not_the_residual(hook)
    model = about.get("model_name") or ""
    model = _TRANSFORMER_LENS_NAMES.get(model, model)
    return Site(model, about.get("model_revision") or "", layer, about.get("context_size") or 0)
