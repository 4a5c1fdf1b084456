"""The model card of a shared dictionary: a README.md with the front matter that the Hugging Face Hub reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import yaml

from bsf_jax.exchange import saelens_export
from bsf_jax.formats.dictionary import DictionaryRecord

_EXAMPLE_BLOCKS = 12
_EXAMPLE_TOKENS = 6
_ABOUT_A_BSF = """\
A [Block-Sparse Featurizer](https://arxiv.org/abs/2606.25234) (BSF) writes each of a model's activations as a sum of a
few blocks. A block is a small subspace, so its code says how strongly a feature is present, and also which variant."""
_ABOUT_AN_SAE = "A sparse autoencoder (SAE) writes each of a model's activations as a sum of a few directions."
_USE = """\
from bsf_jax.analysis import load_dictionary
from bsf_jax.torch import load_module

dictionary = load_dictionary("hf://OWNER/NAME")
codes = dictionary.encode(x)  # x holds raw activations, as a NumPy array [tokens, width]
reconstruction = dictionary.decode(codes)

module = load_module(dictionary)  # the same, as a torch.nn.Module
"""
_PLACES = {
    "residual": "the residual stream that leaves",
    "mlp": "what the MLP adds to the residual stream in",
    "attention": "what attention adds to the residual stream in",
}
# The metrics that the card shows: each one's label and format.
_METRICS = {
    "tokens": ("Tokens trained on, counting repeats", ",.0f"),
    "eval_fvu": ("Fraction of variance unexplained, on held-out tokens", ".4f"),
    "dead": ("Dead blocks", ".1%"),
}


def model_card(dictionary: DictionaryRecord, blocks: Mapping[str, Any] | None, format: str, license: str | None) -> str:
    """Returns the text of the card.

    Args:
        dictionary: The dictionary as it is shared, with nothing private left in it.
        blocks: The content of `blocks.json`, if there is one.
        format: That of the weights beside the card: "bsf" or "saelens".
        license: The Hub's id of a licence, if the user named one.
    """
    is_sae = dictionary.rule.is_sae
    title = "A sparse autoencoder" if is_sae else "A Block-Sparse Featurizer"
    if dictionary.site and dictionary.site.model:
        title += f" for {dictionary.site.model}"
    program = _USE
    if format == "saelens":
        imports = "from huggingface_hub import snapshot_download"
        program = saelens_export.program(dictionary, 'snapshot_download("OWNER/NAME")', imports)
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(dictionary, format, license), sort_keys=False)}---",
        f"# {title}",
        _ABOUT_AN_SAE if is_sae else _ABOUT_A_BSF,
        "It is a tool for studying a model. It holds none of the model's weights, and does not change them.",
        _table(["Property", "Value"], list(_facts(dictionary).items())),
        "## Use",
        "Put the name of this repository in place of OWNER/NAME.",
        f"```python\n{program}```",
    ]
    if np.isfinite(max_norm := dictionary.normalization.max_norm):
        parts.append(f"Training left out activations with a norm above {max_norm:.4g}. Leave those unchanged.")
    if blocks:
        parts += ["## Blocks", *_about_blocks(blocks)]
    return "\n\n".join(parts) + "\n"


def _front_matter(dictionary: DictionaryRecord, format: str, license: str | None) -> dict[str, Any]:
    tag = "sparse-autoencoder" if dictionary.rule.is_sae else "block-sparse-featurizer"
    front: dict[str, Any] = {
        "library_name": "saelens" if format == "saelens" else "bsf_jax",
        "tags": ["interpretability", "dictionary-learning", tag],
    }
    if dictionary.site and "/" in dictionary.site.model:  # the Hub accepts only a full name here
        front["base_model"] = dictionary.site.model
        # The Hub knows finetune, merge, quantized and adapter. Only an adapter leaves the model's weights as they are.
        front["base_model_relation"] = "adapter"
    if license:
        front["license"] = license
    return front


def _facts(dictionary: DictionaryRecord) -> dict[str, str]:
    num_blocks, size, width = dictionary.frames.shape
    facts = {}
    if site := dictionary.site:
        facts["Model"] = _quoted(site.model) if site.model else "not named"
        if site.revision:
            facts["Revision"] = _quoted(site.revision)
        facts["Reads"] = f"{_PLACES[site.kind]} layer {site.layer}, counted from 0"
        if site.context_length:
            facts["Context length"] = f"{site.context_length:,} positions"
    facts["Kind"] = dictionary.kind
    facts["Width of an activation"] = f"{width:,}"
    facts["Blocks"] = f"{num_blocks:,}"
    facts["Dimensions of a block"] = str(size) if (dictionary.sizes == size).all() else f"up to {size}"
    facts["Active blocks for a token"] = str(dictionary.k or "those above their thresholds")
    if dictionary.config.get("train", {}).get("start_from"):
        facts["Started from"] = "another dictionary, whose tokens are not counted below"
    for name, (label, style) in _METRICS.items():
        if name in dictionary.metrics:
            facts[label] = f"{dictionary.metrics[name]:{style}}"
    return facts


def _about_blocks(blocks: Mapping[str, Any]) -> list[str]:
    """Returns a paragraph on `blocks.json`, and a table of some blocks that is spread evenly over their ids."""
    text = (
        f"`blocks.json` gives each block's top tokens, and the share of {blocks['encoded_tokens']:,} tokens on which "
        "it was active."
    )
    described = [row for row in blocks["blocks"] if row["description"]]
    header = ["Block", "Active on", "Top tokens"]
    if described:
        text += f" It also has descriptions of {len(described):,} blocks, which are model-labelled and may be wrong."
        header.append("Description")
    candidates = described or [row for row in blocks["blocks"] if row["tokens"]]
    if not candidates:
        return [text]
    rows = []
    for row in candidates[:: max(1, len(candidates) // _EXAMPLE_BLOCKS)][:_EXAMPLE_BLOCKS]:
        tokens = " ".join(_quoted(token) for token in row["tokens"][:_EXAMPLE_TOKENS])
        cells = [str(row["block"]), f"{row['frequency']:.2%}", tokens]
        rows.append([*cells, _quoted(row["description"])] if described else cells)
    return [f"{text} The table shows evenly spaced blocks, which were not chosen for quality.", _table(header, rows)]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _quoted(text: str) -> str:
    """Returns text as a Python string in a code span, where Markdown makes no link, image or HTML of it.

    That also shows its spaces and invisible characters. A backtick would end the span, and a bar the table's cell.
    """
    literal = repr(text).replace("`", r"\x60").replace("|", r"\x7c")
    return f"`{literal}`"
