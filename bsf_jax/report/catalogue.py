"""The catalogue of all blocks: what their list and their map show, and what the list is sorted and filtered by."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.measures.agreement import CLEAR_MARGIN, Agreement
from bsf_jax.analysis.measures.domains import Labels
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.report.blocks import Summary
from bsf_jax.report.domains import Descriptions
from bsf_jax.report.packing import rounded
from bsf_jax.report.regions import block_map

_LISTED_TOKENS = 6


def catalogue(
    encoded: EncodedCorpus,
    summaries: Sequence[Summary],
    places: Float[np.ndarray, "G 2"],
    domains: Labels,
    descriptions: Descriptions | None,
    agreement: Agreement | None,
) -> dict[str, Any]:
    """Returns a column for each fact about the blocks. A block that has no domain has -1."""
    tokens = [[token for token, *_ in summary.main_tokens[:_LISTED_TOKENS]] for summary in summaries]
    commonest_first = collections.Counter(sorted(filter(None, domains))).most_common()
    number_of = {domain: number for number, (domain, _) in enumerate(commonest_first)}
    rows = descriptions["blocks"] if descriptions else []
    has_words = not patch_grid(encoded.vocabulary) and any(summary.word_strength for summary in summaries)
    return {
        "uses": encoded.uses.tolist(),
        "sizes": encoded.dictionary.sizes.tolist(),
        "tokens": tokens,
        "dimensions": rounded([summary.dimensions for summary in summaries], 2),
        "peaks": rounded([summary.peak for summary in summaries], 2),
        "strengths": rounded([summary.strength for summary in summaries], 2),
        "wordStrengths": rounded([summary.word_strength for summary in summaries], 2) if has_words else None,
        "domains": list(number_of),
        "domainOf": [number_of.get(domain or "", -1) for domain in domains],
        "descriptions": {row["block"]: {"text": row["description"], "score": row.get("score")} for row in rows},
        "areWordLists": bool(descriptions and descriptions.get("are_word_lists")),
        "margins": agreement and rounded(agreement.margins, 2),
        "comesBack": agreement and rounded(agreement.margins >= CLEAR_MARGIN),
        **block_map(places, tokens, domains),
    }
