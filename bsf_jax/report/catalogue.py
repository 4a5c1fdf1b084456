"""The catalogue of all blocks, from which the page makes its list and its map. It has a column for each fact."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bsf_jax.analysis import EncodedCorpus, map_blocks
from bsf_jax.analysis.geometry import Neighbours
from bsf_jax.analysis.measures.agreement import CLEAR_MARGIN, Agreement
from bsf_jax.analysis.measures.domains import Labels
from bsf_jax.report.blocks import Summary
from bsf_jax.report.drawing import PALETTE
from bsf_jax.report.packing import rounded
from bsf_jax.report.regions import find_regions, traits_of

_MAP_SIDE = 10_000  # places are whole numbers up to this
_REGIONS = len(PALETTE) - 1
_MOST_DISTRICTS = 400  # smaller regions, whose names appear as the map is enlarged


def block_columns(encoded: EncodedCorpus, summaries: Sequence[Summary]) -> dict[str, Any]:
    """Returns what the codes say of each block."""
    return {
        "uses": encoded.uses.tolist(),
        "sizes": encoded.dictionary.sizes.tolist(),
        "tokens": [summary.tokens for summary in summaries],
        "dimensions": rounded([summary.dimensions for summary in summaries], 2),
        "strengths": rounded([summary.strength for summary in summaries], 2),
        "wordStrengths": rounded([summary.word_strength for summary in summaries], 2),
        "peaks": rounded([summary.peak for summary in summaries], 2),
    }


def map_columns(
    encoded: EncodedCorpus, summaries: Sequence[Summary], neighbours: Neighbours, domains: Labels
) -> dict[str, Any]:
    """Returns each block's place and region, and the regions' names. An empty block's region is -1."""
    blocks = np.flatnonzero(encoded.dictionary.sizes)
    places = map_blocks(encoded.dictionary, neighbours)
    places -= places[blocks].min(0)
    places *= _MAP_SIDE / max(places[blocks].max(), 1e-9)
    traits = [traits_of(summaries[block].tokens) for block in blocks.tolist()]
    with_domains = [
        {*its_traits, *filter(None, [domains[block]])}
        for block, its_traits in zip(blocks.tolist(), traits, strict=True)
    ]
    region_of_block = np.full(encoded.num_blocks, -1)
    region_of_block[blocks], regions = find_regions(places[blocks], with_domains, _REGIONS)
    _, districts = find_regions(places[blocks], traits, _MOST_DISTRICTS)  # a domain would name too many of them
    districts = [district for district in districts if district["trait"]]
    x, y = rounded(np.nan_to_num(places).T)
    return {"x": x, "y": y, "regionOf": region_of_block.tolist(), "regions": regions, "districts": districts}


def label_columns(domains: Labels, descriptions: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns each block's domain, or -1, and the descriptions by block. The commonest domain comes first."""
    names, counts = np.unique([domain for domain in domains if domain], return_counts=True)
    number_of = {name: number for number, name in enumerate(names[np.argsort(-counts, kind="stable")].tolist())}
    rows = descriptions["blocks"] if descriptions else []
    return {
        "domains": list(number_of),
        "domainOf": [number_of.get(domain, -1) for domain in domains],
        "descriptions": {row["block"]: {"text": row["description"], "score": row.get("score")} for row in rows},
        "areWordLists": bool(descriptions and descriptions.get("are_word_lists")),
    }


def agreement_columns(agreement: Agreement | None) -> dict[str, Any]:
    """Returns each block's margin in a second dictionary, and 1 for each block that comes back there."""
    if not agreement:
        return {"margins": None, "comesBack": None}
    return {"margins": rounded(agreement.margins, 2), "comesBack": rounded(agreement.margins >= CLEAR_MARGIN)}


def match_of(agreement: Agreement, block: int) -> dict[str, Any]:
    """Returns what a block's page says of its match in a second dictionary."""
    size = agreement.sizes[block]
    return {
        "block": int(agreement.matches[block]),
        "overlap": rounded(agreement.overlaps[block], 2),
        "secondOverlap": rounded(agreement.second_overlaps[block], 2),
        "squaredCosines": rounded(agreement.squared_cosines[block, :size], 2),
    }
