"""The catalogue of all blocks, from which the page makes its list and its map. It has a column for each fact."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bsf_jax.analysis import EncodedCorpus, map_blocks
from bsf_jax.analysis.agreement import Agreement
from bsf_jax.analysis.domains import Labels
from bsf_jax.analysis.geometry import Neighbours
from bsf_jax.report.blocks import Summary
from bsf_jax.report.drawing import PALETTE
from bsf_jax.report.packing import rounded
from bsf_jax.report.regions import find_regions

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
        "peaks": rounded([summary.peak for summary in summaries], 2),
    }


def map_columns(encoded: EncodedCorpus, summaries: Sequence[Summary], neighbours: Neighbours) -> dict[str, Any]:
    """Returns each block's place and region, and the regions' names. An empty block's region is -1."""
    blocks = np.flatnonzero(encoded.dictionary.sizes)
    places = map_blocks(encoded.dictionary, neighbours)
    places -= places[blocks].min(0)
    places *= _MAP_SIDE / max(places[blocks].max(), 1e-9)
    tokens = [summaries[block].tokens for block in blocks.tolist()]
    region_of_block = np.full(encoded.num_blocks, -1)
    region_of_block[blocks], regions = find_regions(places[blocks], tokens, _REGIONS, words=2)
    _, districts = find_regions(places[blocks], tokens, _MOST_DISTRICTS, words=1)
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
    }


def match_of(agreement: Agreement, block: int) -> dict[str, Any]:
    """Returns what a block's page says of its match in a second dictionary."""
    size = agreement.sizes[block]
    return {
        "block": int(agreement.matches[block]),
        "overlap": rounded(agreement.overlaps[block], 2),
        "secondOverlap": rounded(agreement.second_overlaps[block], 2),
        "squaredCosines": rounded(agreement.squared_cosines[block, :size], 2),
    }
