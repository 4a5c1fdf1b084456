"""The map of all blocks. It is divided into regions, and each is named by what many of its blocks share."""

import collections
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from sklearn.cluster import KMeans

from bsf_jax.analysis.measures.domains import Labels
from bsf_jax.report.drawing import PALETTE
from bsf_jax.report.packing import rounded

_MAP_SIDE = 10_000  # places are whole numbers up to this
_REGIONS = len(PALETTE) - 1
_MOST_DISTRICTS = 400  # smaller regions, whose names appear as the map is enlarged
_BLOCKS_PER_REGION = 8  # at least, on average
# A trait names a region only if this many of its blocks have it, and it is this much commoner there than elsewhere.
_FEWEST_BLOCKS = 3
_LEAST_SHARE = 0.2
_LEAST_ENRICHMENT = 2
_TOKEN_CLASSES = {
    "punctuation": re.compile(r"\W+"),
    "numbers": re.compile(r"\s*\d+"),
    "parts of words": re.compile(r"[a-z]+"),
    "capitalised words": re.compile(r"\s*[A-Z][a-z]+"),
    "short words": re.compile(r" [a-z]{1,3}"),
    "words in -ing": re.compile(r" [a-z]{2,}ing"),
    "words in -ed": re.compile(r" [a-z]{2,}ed"),
    "words in -ly": re.compile(r" [a-z]{2,}ly"),
    "words in -s": re.compile(r" [a-z]{2,}[^su]s"),
    "words in -ion": re.compile(r" [a-z]{2,}ions?"),
}


def block_map(places: Float[np.ndarray, "G 2"], tokens: Sequence[list[str]], domains: Labels) -> dict[str, Any]:
    """Returns each block's place and region, and the named regions and districts. An empty block's region is -1.

    Args:
        places: What `map_blocks` returned.
        tokens: Each block's main tokens.
        domains: Each block's domain, or None.
    """
    blocks = np.flatnonzero(~np.isnan(places[:, 0]))
    places = places - places[blocks].min(0)
    places *= _MAP_SIDE / max(places[blocks].max(), 1e-9)
    traits = [traits_of(tokens[block]) for block in blocks.tolist()]
    _, districts = find_regions(places[blocks], traits, _MOST_DISTRICTS)  # a domain would name too many of them
    for block, its_traits in zip(blocks.tolist(), traits, strict=True):
        its_traits.update(filter(None, [domains[block]]))
    region_of_block = np.full(len(places), -1)
    region_of_block[blocks], regions = find_regions(places[blocks], traits, _REGIONS)
    for letter, region in zip(string.ascii_uppercase, regions, strict=False):
        region["name"] = f"{letter}: {region['trait']}" if region["trait"] else letter
    return {
        "places": rounded(np.nan_to_num(places)),
        "regionOf": region_of_block.tolist(),
        "regions": regions,
        "districts": [district for district in districts if district["trait"]],
    }


def traits_of(tokens: Sequence[str]) -> set[str]:
    """Returns what could name a block's region: its main tokens, and each class that half of them are in.

    >>> sorted(traits_of([" 1914", " 1918", " War"]))
    ['numbers', '“1914”', '“1918”', '“war”']
    """
    traits = {f"“{token.strip().lower()}”" for token in tokens if token.strip()}
    for name, pattern in _TOKEN_CLASSES.items():
        if tokens and 2 * sum(bool(pattern.fullmatch(token)) for token in tokens) >= len(tokens):
            traits.add(name)
    return traits


def find_regions(
    places: Float[np.ndarray, "n 2"], traits: Sequence[set[str]], most: int
) -> tuple[Int[np.ndarray, " n"], list[dict[str, Any]]]:
    """Clusters places by k-means, and returns each block's region, and the regions.

    A region has its `place`, its number of `blocks`, and its `trait`, which `sharing` of its blocks have. The trait is
    None if its blocks share nothing that sets them apart.

    Args:
        places: Each block's place on the map.
        traits: Each block's traits.
        most: The most regions to make.
    """
    region_count = max(1, min(most, len(places) // _BLOCKS_PER_REGION))
    region_of_block = KMeans(region_count, random_state=0).fit_predict(places)
    overall = collections.Counter(trait for its_traits in traits for trait in its_traits)
    regions = []
    for region in range(region_count):
        members = np.flatnonzero(region_of_block == region)
        counts = collections.Counter(trait for block in members.tolist() for trait in sorted(traits[block]))
        merits = {}
        for trait, count in counts.items():
            share = count / len(members)
            share_elsewhere = (overall[trait] - count) / max(len(places) - len(members), 1)
            if count >= _FEWEST_BLOCKS and share >= max(_LEAST_SHARE, _LEAST_ENRICHMENT * share_elsewhere):
                merits[trait] = share - share_elsewhere
        best = max(merits, key=merits.__getitem__, default=None)
        place = rounded(np.median(places[members], axis=0))
        regions.append({"trait": best, "sharing": counts[best or ""], "blocks": len(members), "place": place})
    return region_of_block, regions
