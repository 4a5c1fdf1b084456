"""Turns a dictionary into a folder that SAELens loads, with a program that runs it there as `bsf eval` runs it here.

By default SAELens rebuilds every token. The dictionary was trained on neither the delimiters nor the masked tokens,
and rebuilding those ruins the model's predictions.
"""

from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.formats.tensor_header import serialize
from bsf_jax.kinds import KINDS, Rule
from bsf_jax.place import HOOKS

WEIGHTS = "sae_weights.safetensors"
CONFIG = "cfg.json"
PROGRAM = "run_in_saelens.py"
_VERSION = "6.61.5"  # SAELens reads a config that names no version as one from before its version 6
# The architecture of SAELens that follows each rule.
_ARCHITECTURES = {
    Rule(): "topk_bsf",
    Rule(cut="threshold"): "jumprelu_bsf",
    Rule(floor=0): "topk",
    Rule(floor=0, cut="threshold"): "jumprelu",
}
_MASK = """\
def pass_outliers(module, inputs, reconstruction):
    # Training left out activations with such norms, as of attention sinks.
    is_outlier = inputs[0].norm(dim=-1, keepdim=True) > {max_norm}
    return torch.where(is_outlier, inputs[0], reconstruction)


sae.register_forward_hook(pass_outliers)"""


def saelens_files(record: DictionaryRecord) -> files.Files:
    """Returns the weights, a program that runs them, and the config. The weights take in the mean and the scale."""
    num_blocks, size, width = record.frames.shape
    rule = record.rule._replace(rows=None) if size == 1 else record.rule  # a block's only row is all of its rows
    if not (architecture := _ARCHITECTURES.get(rule)):
        raise BsfError(
            f"SAELens has no architecture for the rule of this {record.kind} dictionary: {KINDS[record.kind].summary}. "
            "To use it in PyTorch, TransformerLens or nnsight, load it with bsf_jax.torch.load_module."
        )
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
    return {
        WEIGHTS: serialize({name: np.asarray(value, np.float32) for name, value in tensors.items()}),
        PROGRAM: [program(record, "Path(__file__).parent", "from pathlib import Path").encode()],
        CONFIG: files.as_json(config | {"metadata": _metadata(record)}),
    }


def program(record: DictionaryRecord, folder: str, imports: str = "") -> str:
    """Returns the program's source. `folder` is a Python expression for the export's folder, which needs `imports`."""
    header = ["import torch", imports, "from sae_lens import SAE"]
    if record.site:
        header.append("from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge")
    parts = ["\n".join(filter(None, header)), f"sae = SAE.load_from_disk({folder})"]
    if np.isfinite(max_norm := record.normalization.max_norm):
        parts.append("\n" + _MASK.format(max_norm=f"{max_norm:.9g}"))
    parts.append(_splicing(record.site) if record.site else "# sae(x) reconstructs raw activations x.")
    return "\n\n".join(parts) + "\n"


def _excluded_tokens(site: Site) -> list[int] | bool:
    """Returns SAELens's `exclude_special_tokens`: the ids of the delimiters, or True if they are not known."""
    if isinstance(site.delimiters, Delimiters):
        return sorted({*site.delimiters.opening, *site.delimiters.closing})
    return True


def _splicing(site: Site) -> str:
    """Returns the statements that load the model, and run it on a text with the dictionary spliced in."""
    revision = f", revision={site.revision!r}" if site.revision and site.model and not site.is_local else ""
    lines = [
        f'model = SAETransformerBridge.boot_transformers({site.model or "OWNER/MODEL"!r}{revision}, device="cpu")',
        'text = "The meeting was moved from March to April."',
    ]
    has_loss = True
    if isinstance(site.delimiters, Delimiters):
        opening, closing = site.delimiters
        window = ", ".join([*map(str, opening), "*ids", *map(str, closing)])
        lines.append('ids = model.tokenizer(text, add_special_tokens=False)["input_ids"]')
        lines.append(f"tokens = torch.tensor([[{window}]])")
        has_loss = not closing  # only an encoder's windows are closed
    else:
        lines.append("tokens = model.to_tokens(text, prepend_bos=True)")
    call = f"model.run_with_saes(tokens, saes=[sae], exclude_special_tokens={_excluded_tokens(site)}"
    if has_loss:
        lines += [f'logits, loss = {call}, return_type="both")', "print(loss.item())"]
    else:
        lines.append(f"output = {call})")
    return "\n".join(lines)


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
        "exclude_special_tokens": _excluded_tokens(site),
        "model_class_name": "TransformerBridge",
        "model_revision": site.revision,
    }
