"""Divides the map of blocks into regions, and names each by the tokens that set its blocks apart."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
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
            weights[region][token.strip()] += 1 / (1 + rank)
            overall[token.strip()] += 1 / (1 + rank)

    regions = []
    for region, its_weights in enumerate(weights):
        # A good name is common in the region, rare outside it, and a word rather than a fragment.
        scores = {
            token: weight**2 / overall[token] * math.log(1 + min(len(token), 5))
            for token, weight in its_weights.items()
        }
        best = sorted(filter(None, scores), key=scores.__getitem__, reverse=True)[:words]
        x, y = np.median(places[region_of_block == region], axis=0).tolist()
        regions.append({"name": " · ".join(best) or f"region {region + 1}", "x": round(x), "y": round(y)})
    return region_of_block, regions


def _k_means(places: Float[np.ndarray, "n 2"], count: int) -> Int[np.ndarray, " n"]:
    """Returns each place's cluster. The clusters are numbered from 0, and none is empty."""
    from sklearn.cluster import KMeans

    count = min(count, len(np.unique(places, axis=0)))
    clusters = KMeans(count, max_iter=_ROUNDS, random_state=0).fit_predict(places)
    return np.unique(clusters, return_inverse=True)[1]
