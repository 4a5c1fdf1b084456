"""How near blocks' subspaces lie to each other."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.dictionary import Dictionary, slices

_TILE_ROWS = 2048
_SPARE_CANDIDATES = 4  # the shortlist is made in float32, which may misorder blocks that nearly tie


class Neighbours(NamedTuple):
    """For each of n blocks, the ids of its nearest blocks, nearest first, and its overlap with each."""

    blocks: Int[np.ndarray, "n count"]
    overlaps: Float[np.ndarray, "n count"]

    @property
    def distances(self) -> Float[np.ndarray, "n count"]:
        """The chordal distances: the root of the mean squared sine of the principal angles."""
        return np.sqrt(np.maximum(1 - self.overlaps, 0))


Nearest = Callable[[Dictionary, int, Int[np.ndarray, " n"]], Neighbours]  # such as `nearest_blocks`


def nearest_blocks(
    dictionary: Dictionary,
    count: int = 10,
    among: Int[np.ndarray, " n"] | None = None,
    search: Callable[..., Int[np.ndarray, "n candidates"]] | None = None,
) -> Neighbours:
    """Finds, for each block, the other blocks that overlap it most.

    The overlap of two blocks is the mean squared cosine of their principal angles, over the larger block's dimensions.
    It is 1 for equal subspaces and 0 for orthogonal ones. For an SAE, opposite latents have an overlap of -1.

    Args:
        dictionary: The dictionary whose blocks are compared.
        count: How many neighbours to find for each block.
        among: The ids of the blocks to compare with each other. By default, all of them.
        search: A replacement for NumPy's search for a shortlist, such as one that runs on an accelerator.

    >>> from bsf_jax.analysis import toy_codes
    >>> dictionary = toy_codes().dictionary
    >>> nearest_blocks(dictionary, count=2, among=np.arange(3)).blocks.shape
    (3, 2)
    """
    ids = np.arange(len(dictionary.frames)) if among is None else np.asarray(among)
    count = min(count, len(ids) - 1)
    if count < 1:
        return Neighbours(np.empty((len(ids), 0), int), np.empty((len(ids), 0)))
    subspaces = dictionary.subspaces
    sizes = np.maximum(dictionary.sizes, 1).astype(np.float32)
    is_signed = dictionary.traits.is_rectified

    shortlisted = min(count + _SPARE_CANDIDATES, len(ids) - 1)
    candidates = ids[(search or _candidates)(subspaces, sizes, ids, shortlisted, is_signed)]

    overlaps = np.empty(candidates.shape)
    for rows in slices(len(ids), 16 * shortlisted * subspaces[0].size):
        own = subspaces[ids[rows], None].astype(np.float64)
        cosines = subspaces[candidates[rows]].astype(np.float64) @ own.mT
        larger_sizes = np.maximum(sizes[candidates[rows]], sizes[ids[rows], None])
        overlaps[rows] = _square_in_place(cosines, is_signed).sum((2, 3)) / larger_sizes
    order = np.argsort(-overlaps, axis=1, kind="stable")[:, :count]
    return Neighbours(np.take_along_axis(candidates, order, 1), np.take_along_axis(overlaps, order, 1))


def _square_in_place(cosines: np.ndarray, is_signed: bool) -> np.ndarray:
    cosines *= np.abs(cosines) if is_signed else cosines
    return cosines


def _candidates(
    subspaces: Float[np.ndarray, "G b d"],
    sizes: Float[np.ndarray, " G"],
    ids: Int[np.ndarray, " n"],
    count: int,
    is_signed: bool,
) -> Int[np.ndarray, "n count"]:
    """Shortlists each block's neighbours in float32, as places in `ids`. Each pair of tiles is multiplied once."""
    _, size, width = subspaces.shape
    best_overlaps = np.full((len(ids), count), -np.inf, np.float32)
    best_places = np.zeros((len(ids), count), int)

    def keep_best(rows: np.ndarray, columns: np.ndarray, overlaps: Float[np.ndarray, "rows columns"]) -> None:
        pool = np.concatenate([best_overlaps[rows], overlaps], axis=1)
        top = np.argpartition(pool, -count, axis=1)[:, -count:]
        earlier_places = np.take_along_axis(best_places[rows], top % count, 1)
        best_places[rows] = np.where(top < count, earlier_places, columns[0] + top - count)
        best_overlaps[rows] = np.take_along_axis(pool, top, 1)

    def directions(tile: np.ndarray) -> Float[np.ndarray, "b*tile d"]:
        return subspaces[ids[tile]].swapaxes(0, 1).reshape(-1, width)

    blocks_per_tile = max(1, _TILE_ROWS // size)
    tiles = np.split(np.arange(len(ids)), range(blocks_per_tile, len(ids), blocks_per_tile))
    for number, rows in enumerate(tqdm(tiles, desc="Finding neighbours", delay=5, leave=False)):
        left = directions(rows)
        for columns in tiles[: number + 1]:
            squares = _square_in_place(left @ directions(columns).T, is_signed)
            overlaps = squares.reshape(size, -1).sum(0).reshape(len(rows), size, -1).sum(1)
            overlaps /= np.maximum(sizes[ids[rows], None], sizes[ids[columns]])
            if columns is rows:
                np.fill_diagonal(overlaps, -np.inf)
            else:
                keep_best(columns, rows, overlaps.T)
            keep_best(rows, columns, overlaps)
    return best_places
