"""Writes the Python program that runs an exported dictionary in SAELens, as `bsf eval` runs it here.

By default SAELens rebuilds every token. The dictionary was trained on neither the delimiters nor the masked tokens,
and rebuilding those ruins the model's predictions.
"""

import numpy as np

from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Delimiters, Site

_MASK = """\
def pass_outliers(module, inputs, reconstruction):
    # Training left out activations with such norms, as of attention sinks.
    is_outlier = inputs[0].norm(dim=-1, keepdim=True) > {max_norm}
    return torch.where(is_outlier, inputs[0], reconstruction)


sae.register_forward_hook(pass_outliers)"""


def program(record: DictionaryRecord, folder: str, imports: str = "") -> str:
    """Returns the program's source.

    Args:
        record: The dictionary that was exported.
        folder: A Python expression that gives the export's folder.
        imports: A statement that imports what that expression needs.
    """
    header = ["import torch", imports, "from sae_lens import SAE"]
    if record.site:
        header.append("from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge")
    parts = ["\n".join(filter(None, header)), f"sae = SAE.load_from_disk({folder})"]
    if np.isfinite(max_norm := record.normalization.max_norm):
        parts.append("\n" + _MASK.format(max_norm=f"{max_norm:.9g}"))
    parts.append(_splicing(record.site) if record.site else "# sae(x) reconstructs raw activations x.")
    return "\n\n".join(parts) + "\n"


def excluded_tokens(site: Site) -> list[int] | bool:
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
    call = f"model.run_with_saes(tokens, saes=[sae], exclude_special_tokens={excluded_tokens(site)}"
    if has_loss:
        lines += [f'logits, loss = {call}, return_type="both")', "print(loss.item())"]
    else:
        lines.append(f"output = {call})")
    return "\n".join(lines)
