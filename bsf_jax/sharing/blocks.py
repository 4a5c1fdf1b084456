"""What a shared dictionary says of each block: how often it fires, its top tokens, and its description."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.encoded import EncodedCorpus, Firing
from bsf_jax.sharing.privacy import is_hub_name

FORMAT_VERSION = 1
_TOKENS_PER_BLOCK = 10
_QUOTED_WORDS = 6  # a description that has so many words in a row from the corpus is taken to quote it
# Chinese, Japanese and Thai have no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def summarize_blocks(encoded: EncodedCorpus, descriptions: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the content of `blocks.json`, which has a row for each block, and no passage of the corpus."""
    if descriptions and descriptions.get("are_word_lists"):
        cause = "they only list the block's words, which may come from one document"
        left_out.report(len(descriptions["blocks"]), "description", cause)
        descriptions = None
    described = _without_quotes(encoded, descriptions["blocks"]) if descriptions else {}
    num_tokens = int(encoded.codes.kept.sum())
    rows = []
    with left_out.Counts() as omissions:
        for block in tqdm(range(encoded.num_blocks), desc="Finding top tokens", unit="block", delay=2, leave=False):
            firing = encoded.firing(block)
            tokens = _top_tokens(encoded, firing)
            if len(firing.rows) and not tokens:
                omissions.add("token list", "the block fires on no token in two documents", f"that of block {block}")
            frequency = float(f"{len(firing.rows) / max(1, num_tokens):.3g}")
            rows.append({"block": block, "frequency": frequency, "tokens": tokens, "description": described.get(block)})
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "encoded_tokens": num_tokens}
    if descriptions:
        judge = descriptions["explainer"]
        summary |= {"labels": "model-labelled", "explainer": judge if is_hub_name(judge) else None}
    return summary | {"blocks": rows}


def _top_tokens(encoded: EncodedCorpus, firing: Firing) -> list[str]:
    """Ranks the tokens on which a block fires in at least two documents. Any other might point to its document."""
    token_ids = encoded.labels.ids[firing.rows]
    documents = encoded.codes.document_ids[firing.rows]
    _, first_use, token_of_use = np.unique(token_ids, return_index=True, return_inverse=True)
    is_in_another_document = documents != documents[first_use][token_of_use]
    is_kept = np.isin(token_of_use, token_of_use[is_in_another_document])
    best = main_tokens(token_ids[is_kept], firing.norms[is_kept], _TOKENS_PER_BLOCK)
    return [encoded.labels.pieces[token] for token in best.ids]


def _without_quotes(encoded: EncodedCorpus, rows: list[dict[str, Any]]) -> dict[int, str]:
    """Returns each block's description, unless it quotes the corpus. The judge that wrote it had read passages."""
    phrases = {row["block"]: set(_phrases(row["description"])) for row in rows}
    quoted = set().union(*phrases.values()).intersection(_phrases(encoded.text[0]))
    quoting = {block for block, own in phrases.items() if own & quoted}
    cause = f"{_QUOTED_WORDS} or more words in a row are from the corpus"
    left_out.report(len(quoting), "description", cause, f"that of block {min(quoting, default=0)}")
    return {row["block"]: row["description"] for row in rows if row["block"] not in quoting}


def _phrases(text: str) -> Iterator[tuple[str, ...]]:
    """Yields each run of `_QUOTED_WORDS` words, in lower case and without punctuation."""
    words = _WORD.findall(text.lower())
    for start in range(len(words) - _QUOTED_WORDS + 1):
        yield tuple(words[start : start + _QUOTED_WORDS])
