"""Divides the map of blocks into regions, and names each by the tokens that set its blocks apart."""

import collections
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

_ROUNDS = 20
_BLOCKS_PER_REGION = 8  # at least, on average


def find_regions(
    places: Float[np.ndarray, "n 2"], tokens: Sequence[Sequence[str]], most: int, words: int
) -> tuple[Int[np.ndarray, " n"], list[dict[str, Any]]]:
    """Clusters places by k-means, and returns each block's region, and each region's name and centre.

    Args:
        places: Each block's place on the map.
        tokens: Each block's main tokens, strongest first.
        most: The most regions to make.
        words: How many tokens make a name.
    """
    region_of_block = _k_means(places, max(1, min(most, len(places) // _BLOCKS_PER_REGION)))
    weights = [collections.defaultdict[str, float](float) for _ in range(region_of_block.max() + 1)]
    overall = collections.defaultdict[str, float](float)
    for region, its_tokens in zip(region_of_block.tolist(), tokens, strict=True):
        for rank, token in enumerate(its_tokens):
            weights[region][token] += 1 / (1 + rank)
            overall[token] += 1 / (1 + rank)

    regions = []
    taken = {""}  # no word names two regions
    for region, its_weights in enumerate(weights):
        scores = {token: _merit(token, weight, overall[token]) for token, weight in its_weights.items()}
        best: list[str] = []
        for token in sorted(scores, key=scores.__getitem__, reverse=True):
            if len(best) < words and token.strip().lower() not in taken:
                best.append(token.strip())
                taken.add(token.strip().lower())
        x, y = np.median(places[region_of_block == region], axis=0).tolist()
        regions.append({"name": " · ".join(best) or f"region {region + 1}", "x": round(x), "y": round(y)})
    return region_of_block, regions


def _merit(token: str, weight: float, overall_weight: float) -> float:
    """A good name is common in its region and rare outside it. It is a whole word, and not a short one."""
    is_word = token.startswith(" ") and token[1:].isalpha() and len(token) > 4
    return weight * (weight / overall_weight) * (1 if is_word else 0.1)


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
