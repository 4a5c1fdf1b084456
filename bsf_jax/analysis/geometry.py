"""Finds the blocks whose subspaces overlap most, in one dictionary or between two.

The overlap of two blocks is the mean squared cosine of their principal angles, over the larger block's dimensions. It
is 1 for equal subspaces and 0 for orthogonal ones. Between SAEs, opposite latents have an overlap of -1.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.device import NUMPY, Device, top_k
from bsf_jax.analysis.dictionary import Dictionary, slices

_TILE_ROWS = 4000  # with a power of two, reading a tile by column is slow on a CPU
_SPARE_CANDIDATES = 4  # the shortlist is made in float32, which may misorder blocks that nearly tie


class Neighbours(NamedTuple):
    """For each of n blocks, the ids of its nearest blocks, nearest first, and its overlap with each."""

    blocks: Int[np.ndarray, "n count"]
    overlaps: Float[np.ndarray, "n count"]


class Blocks(NamedTuple):
    """Some blocks of a dictionary."""

    dictionary: Dictionary
    ids: Int[np.ndarray, " n"]


def nearest_blocks(
    dictionary: Dictionary, count: int = 10, among: Int[np.ndarray, " n"] | None = None, device: Device = NUMPY
) -> Neighbours:
    """Finds, for each block, the other blocks that overlap it most.

    Args:
        dictionary: The dictionary whose blocks are compared.
        count: How many neighbours to find for each block.
        among: The ids of the blocks to compare with each other. By default, all of them.
        device: Where the search runs. It takes time as (G b)² d.

    >>> from bsf_jax.analysis import toy_codes
    >>> nearest_blocks(toy_codes().dictionary, count=2, among=np.arange(3)).blocks.shape
    (3, 2)
    """
    blocks = Blocks(dictionary, np.arange(len(dictionary.frames)) if among is None else np.asarray(among))
    count = min(count, len(blocks.ids) - 1)
    if count < 1:
        return Neighbours(np.empty((len(blocks.ids), 0), int), np.empty((len(blocks.ids), 0)))
    found = best_matches(blocks, blocks, count + 1, device)
    overlaps, places = top_k(np.where(found.blocks == blocks.ids[:, None], -np.inf, found.overlaps), count)
    return Neighbours(np.take_along_axis(found.blocks, places, 1), overlaps)


def best_matches(ours: Blocks, theirs: Blocks, count: int, device: Device) -> Neighbours:
    """Returns, for each of our blocks, the `count` of theirs that overlap it most."""
    shortlisted = min(count + _SPARE_CANDIDATES, len(theirs.ids))
    candidates = np.sort(theirs.ids[_shortlist(ours, theirs, shortlisted, device)])  # a tie goes to the lower id
    squares = _square(cosines_between(ours, theirs.dictionary, candidates), ours, theirs)
    larger_sizes = np.maximum(ours.dictionary.sizes[ours.ids, None], theirs.dictionary.sizes[candidates])
    overlaps, places = top_k(squares.sum((2, 3)) / larger_sizes.clip(1), count)
    return Neighbours(np.take_along_axis(candidates, places, 1), overlaps)


def cosines_between(ours: Blocks, other: Dictionary, partners: Int[np.ndarray, "n c"]) -> Float[np.ndarray, "n c b b2"]:
    """Returns, in float64, the cosines between each of our blocks' rows and those of its partners in `other`."""
    cosines = np.empty((*partners.shape, ours.dictionary.frames.shape[1], other.frames.shape[1]))
    for part in slices(len(partners), 16 * (ours.dictionary.frames[0].size + partners.shape[1] * other.frames[0].size)):
        our_rows = ours.dictionary.subspaces[ours.ids[part], None].astype(np.float64)
        cosines[part] = our_rows @ other.subspaces[partners[part]].astype(np.float64).mT
    return cosines


def _square(cosines: Any, ours: Blocks, theirs: Blocks) -> Any:
    """Squares cosines, in place if they are NumPy's. Two SAEs have no negative codes, so there the sign is kept."""
    cosines *= abs(cosines) if ours.dictionary.rule.is_sae and theirs.dictionary.rule.is_sae else cosines
    return cosines


def _shortlist(ours: Blocks, theirs: Blocks, count: int, device: Device) -> Int[np.ndarray, "n count"]:
    """Returns each block's best matches in float32, as places in `theirs.ids`. It takes one tile of pairs at a time."""
    is_symmetric = ours is theirs  # then only the tiles up to the diagonal are multiplied
    our_frames = device.put(ours.dictionary.subspaces)
    their_frames = our_frames if is_symmetric else device.put(theirs.dictionary.subspaces)
    our_sizes, their_sizes = (each.dictionary.sizes[each.ids].clip(1).astype(np.float32) for each in (ours, theirs))
    best_overlaps = np.full((len(ours.ids), count), -np.inf, np.float32)
    best_places = np.zeros((len(ours.ids), count), int)

    def keep_best(rows: slice, columns: slice, overlaps: Float[Any, "rows columns"]) -> None:
        values, places = map(np.asarray, device.top_k(overlaps, min(count, overlaps.shape[1])))
        pooled_places = np.hstack([best_places[rows], columns.start + places])
        best_overlaps[rows], kept = top_k(np.hstack([best_overlaps[rows], values]), count)
        best_places[rows] = np.take_along_axis(pooled_places, kept, 1)

    for number, rows in enumerate(tqdm(_tiles(ours), desc="Comparing blocks", delay=5, leave=False)):
        left = our_frames[ours.ids[rows]].swapaxes(0, 1)  # [b, blocks, d], so that the sums below read long runs
        for columns in _tiles(theirs)[: number + 1 if is_symmetric else None]:
            right = their_frames[theirs.ids[columns]].swapaxes(0, 1)
            cosines = device.matmul(left.reshape(-1, left.shape[2]), right.reshape(-1, right.shape[2]).T)
            sums = _square(cosines, ours, theirs).reshape(*left.shape[:2], *right.shape[:2]).sum(0).sum(1)
            overlaps = sums / device.put(our_sizes[rows, None]).clip(their_sizes[columns])
            keep_best(rows, columns, overlaps)
            if is_symmetric and columns != rows:
                keep_best(columns, rows, overlaps.T)
    return best_places


def _tiles(blocks: Blocks) -> list[slice]:
    step = max(1, _TILE_ROWS // blocks.dictionary.frames.shape[1])
    return [slice(start, start + step) for start in range(0, len(blocks.ids), step)]
