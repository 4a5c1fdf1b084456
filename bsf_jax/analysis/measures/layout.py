"""Lays blocks out on a map, so that those whose subspaces overlap lie near each other.

The method is t-SNE (van der Maaten and Hinton, 2008) on the graph of nearest blocks: neighbours attract, and all blocks
repel. The repulsion is summed on a grid by FFT (Linderman et al., 2019), so a step takes time linear in the number of
blocks. A place is a complex number, x + iy.
"""

import numpy as np
import scipy
from jaxtyping import Complex, Float, Int
from tqdm import tqdm

from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.geometry import Neighbours, nearest_blocks

_NEIGHBOURS = 10
# The factor on the attraction at each step. A large one first gathers the clusters.
_EXAGGERATIONS = np.concatenate([np.full(100, 8.0), np.geomspace(8, 1.2, 100), np.full(150, 1.2)])
_MOMENTUM = 0.8
_LONGEST_STEP = 2.0
_LEAST_SPREAD = 0.01
_CELL = 0.6  # the side of a cell of the grid, where the repulsion's own scale is 1


def map_blocks(dictionary: Dictionary, neighbours: Neighbours | None = None, seed: int = 0) -> Float[np.ndarray, "G 2"]:
    """Returns a place on a map for each block. Empty blocks get NaN.

    Only nearness means anything: the axes, and the distances between far regions, do not.

    Args:
        dictionary: The dictionary to map.
        neighbours: What `nearest_blocks` returns for the blocks that are not empty. By default it is called.
        seed: Seeds the places from which the layout starts.

    >>> from bsf_jax.analysis import toy_codes
    >>> dictionary = toy_codes().dictionary
    >>> map_blocks(dictionary).shape == (len(dictionary.frames), 2)
    True
    """
    blocks = np.flatnonzero(dictionary.sizes)
    neighbours = neighbours or nearest_blocks(dictionary, _NEIGHBOURS, blocks)
    places = np.full((len(dictionary.frames), 2), np.nan)
    places[blocks] = lay_out(np.searchsorted(blocks, neighbours.blocks), seed)
    return places


def lay_out(nearest: Int[np.ndarray, "n count"], seed: int = 0) -> Float[np.ndarray, "n 2"]:
    """Returns a place for each of n points, given the points nearest to each, nearest first."""
    points, count = nearest.shape
    if count == 0:
        return np.zeros((points, 2))
    weights = 1 / np.arange(2, count + 2, dtype=np.float32)  # a nearer neighbour pulls harder
    weights /= weights.sum()
    rng = np.random.default_rng(seed)
    places = (_LEAST_SPREAD * rng.standard_normal((points, 2))).astype(np.float32).view(np.complex64)[:, 0]
    velocity = np.zeros_like(places)
    # A point that is the neighbour of many is pulled by many, and must take shorter steps.
    pulls = 1 + np.bincount(nearest.ravel(), np.tile(weights, points), points)
    for exaggeration in tqdm(_EXAGGERATIONS, desc="Laying out the map", delay=5, leave=False):
        force = _attraction(places, nearest, weights) + 2 * points * _repulsion(places) / exaggeration
        velocity = _MOMENTUM * velocity + force / pulls
        velocity /= np.maximum(1, np.abs(velocity) / _LONGEST_STEP)
        places += velocity
        places -= places.mean()
        places *= max(1, _LEAST_SPREAD / places.std())  # a tight graph would shrink to one point
    return np.column_stack([places.real, places.imag])


def _attraction(
    places: Complex[np.ndarray, " n"], nearest: Int[np.ndarray, "n count"], weights: Float[np.ndarray, " count"]
) -> Complex[np.ndarray, " n"]:
    gaps = places[nearest] - places[:, None]
    pulls = gaps * (weights / (1 + gaps.real**2 + gaps.imag**2))
    forces = pulls.sum(1)
    np.subtract.at(forces, nearest.ravel(), pulls.ravel())  # each neighbour is pulled back
    return forces


def _repulsion(places: Complex[np.ndarray, " n"]) -> Complex[np.ndarray, " n"]:
    """Shares each point among the four corners of its cell, and convolves that density with the force of one point."""
    xy = np.stack([places.real, places.imag])
    cell = min(_CELL, np.ptp(xy, axis=1).max() / 32)
    xy = (xy - xy.min(1, keepdims=True)) / cell
    side = int(xy.max()) + 2
    corners = xy.astype(int) + np.array([(0, 0), (0, 1), (1, 0), (1, 1)])[..., None]
    shares = (1 - np.abs(corners - xy)).prod(1)
    nodes = corners[:, 0] * side + corners[:, 1]
    density = np.bincount(nodes.ravel(), shares.ravel(), side**2).reshape(side, side).astype(np.float32)

    padded = scipy.fft.next_fast_len(2 * side)  # so that the convolution does not wrap round
    offsets = (scipy.fft.fftfreq(padded) * padded * cell).astype(np.float32)
    similarity = 1 / (1 + offsets[:, None] ** 2 + offsets**2)
    force = (offsets[:, None] + 1j * offsets) * similarity**2
    spectrum = scipy.fft.fft2(density, (padded, padded))
    field = scipy.fft.ifft2(spectrum * scipy.fft.fft2(force))[:side, :side]
    # By Parseval's theorem, this is the sum of the similarities of all pairs of points.
    total = (np.abs(spectrum) ** 2 * scipy.fft.fft2(similarity).real).sum() / padded**2
    return (field.ravel()[nodes] * shares).sum(0) / total
