"""Divides the map of blocks into regions, and names each by what many of its blocks share."""

import collections
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

_ROUNDS = 20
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

    A region has its centre, its number of `blocks`, and its `trait`, which `sharing` of its blocks have. The trait is
    None if its blocks share nothing that sets them apart.

    Args:
        places: Each block's place on the map.
        traits: Each block's traits.
        most: The most regions to make.
    """
    region_of_block = _k_means(places, max(1, min(most, len(places) // _BLOCKS_PER_REGION)))
    overall = collections.Counter(trait for its_traits in traits for trait in its_traits)
    regions = []
    for region in range(region_of_block.max() + 1):
        members = np.flatnonzero(region_of_block == region)
        counts = collections.Counter(trait for block in members.tolist() for trait in sorted(traits[block]))
        merits = {}
        for trait, count in counts.items():
            share = count / len(members)
            share_elsewhere = (overall[trait] - count) / max(len(places) - len(members), 1)
            if count >= _FEWEST_BLOCKS and share >= max(_LEAST_SHARE, _LEAST_ENRICHMENT * share_elsewhere):
                merits[trait] = share - share_elsewhere
        best = max(merits, key=merits.__getitem__, default=None)
        x, y = np.median(places[members], axis=0).round().tolist()
        regions.append({"trait": best, "sharing": counts[best] if best else 0, "blocks": len(members), "x": x, "y": y})
    return region_of_block, regions


def _k_means(places: Float[np.ndarray, "n 2"], count: int) -> Int[np.ndarray, " n"]:
    """Returns each place's cluster. The clusters are numbered from 0, and none is empty."""
    centres = []
    distances = np.full(len(places), np.inf)
    for _ in range(count):  # each starts at the place that is furthest from those before it
        centres.append(places[distances.argmax()])
        distances = np.minimum(distances, np.hypot(*(places - centres[-1]).T))
    with warnings.catch_warnings(action="ignore"):  # that a cluster is empty
        _, clusters = scipy.cluster.vq.kmeans2(places, np.array(centres), _ROUNDS, minit="matrix")
    return np.unique(clusters, return_inverse=True)[1]
