"""Writes a dictionary as a folder that SAELens loads."""

from pathlib import Path
from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.exchange.importers import saelens_usage
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.place import HOOKS

WEIGHTS = "sae_weights.safetensors"
CONFIG = "cfg.json"
PROGRAM = "run_in_saelens.py"
_VERSION = "6.61.5"  # SAELens reads a config that names no version as one from before its version 6
_ADVICE = "To use it in PyTorch, TransformerLens or nnsight, load it with bsf_jax.torch.load_module."


def write(folder: Path, record: DictionaryRecord) -> None:
    """Writes the weights, a program that runs them, and the config.

    The mean and scale go into the weights, so SAELens takes raw activations.
    """
    architecture = _architecture(record)
    num_blocks, size, width = record.frames.shape
    scale = record.normalization.scale
    encoder = scale * record.gain[:, None, None] * record.encoder_rows
    tensors = {
        "W_enc": encoder.reshape(-1, width).T,
        "b_enc": np.zeros(num_blocks * size) if record.bias is None else record.bias.ravel(),
        "W_dec": record.frames.reshape(-1, width) / scale,
        "b_dec": record.normalization.mean,
    }
    config = {
        "architecture": architecture,
        "d_in": width,
        "d_sae": num_blocks * size,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
    }
    if record.threshold is None:
        config |= {"k": record.k, "rescale_acts_by_decoder_norm": False}
    else:
        tensors["threshold"] = record.threshold
    if architecture.endswith("_bsf"):
        config["block_size"] = size
    paths.make_folder(folder)
    files.write_tensors(folder / WEIGHTS, {name: np.asarray(value, np.float32) for name, value in tensors.items()})
    with files.replacing(folder / PROGRAM) as partial:
        program = saelens_usage.program(record, "Path(__file__).parent", "from pathlib import Path")
        partial.write_text(program, encoding="utf-8")
    files.write_json(folder / CONFIG, config | {"metadata": _metadata(record)})


def _architecture(record: DictionaryRecord) -> str:
    """Returns SAELens's architecture that encodes exactly as the dictionary does. Raises if it has none."""
    traits = record.traits
    if traits.is_shrunk:
        raise _refusal(record, "shortens each active block's code by its threshold")
    if traits.is_anchored and record.frames.shape[1] > 1:
        raise _refusal(record, "ranks blocks by their first coordinate, where SAELens ranks them by their norm")
    rule = "jumprelu" if traits.is_thresholded else "topk"
    # An anchored block of one dimension is an SAE's latent.
    return rule if traits.is_rectified or traits.is_anchored else f"{rule}_bsf"


def _refusal(record: DictionaryRecord, reason: str) -> BsfError:
    return BsfError(f"SAELens has no architecture for this {record.kind} dictionary, which {reason}. {_ADVICE}")


def _metadata(record: DictionaryRecord) -> dict[str, Any]:
    """Returns the part of the config that says where the dictionary reads.

    SAELens keeps `max_norm`, `model_revision` and `delimiters` without using them. Our import reads them.
    """
    metadata: dict[str, Any] = {"sae_lens_version": _VERSION, "sae_lens_training_version": None}
    if np.isfinite(record.normalization.max_norm):
        metadata["max_norm"] = float(record.normalization.max_norm)
    site = record.site
    if site is None:
        return metadata
    metadata |= {key: value for key, value in site.to_header().items() if key == "delimiters"}
    return metadata | {
        "model_name": site.model or None,
        "hook_name": f"blocks.{site.layer}.{HOOKS[site.kind]}",
        "context_size": site.context_length or None,
        "prepend_bos": True,
        "exclude_special_tokens": saelens_usage.excluded_tokens(site),
        "model_class_name": "TransformerBridge",
        "model_revision": site.revision,
    }
