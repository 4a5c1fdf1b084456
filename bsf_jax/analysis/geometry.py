"""How near blocks' subspaces lie to each other."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.dictionary import Dictionary, slices

_TILE_ROWS = 2048
_SPARE_CANDIDATES = 4  # float32 ranks them, and may misorder those that nearly tie


class Neighbours(NamedTuple):
    blocks: Int[np.ndarray, "n count"]  # nearest first
    overlaps: Float[np.ndarray, "n count"]

    @property
    def distances(self) -> Float[np.ndarray, "n count"]:
        """Chordal: the root of the mean squared sine of the principal angles."""
        return np.sqrt(np.maximum(1 - self.overlaps, 0))


Nearest = Callable[[Dictionary, int, Int[np.ndarray, " n"]], Neighbours]  # such as `nearest_blocks`


def nearest_blocks(
    dictionary: Dictionary,
    count: int = 10,
    among: Int[np.ndarray, " n"] | None = None,
    search: Callable[..., Int[np.ndarray, "n candidates"]] | None = None,
) -> Neighbours:
    """For each block of `among`, the others there that overlap it most.

    An overlap is the mean squared cosine of the principal angles, over the larger block's dimensions. An SAE's latents
    have a sense, so the square keeps the cosine's sign. `search` takes the place of NumPy's search for candidates.
    """
    ids = np.arange(len(dictionary.frames)) if among is None else np.asarray(among)
    subspaces, sizes = dictionary.subspaces, np.maximum(dictionary.sizes, 1).astype(np.float32)
    count, is_signed = min(count, len(ids) - 1), dictionary.traits.is_rectified
    if count < 1:
        return Neighbours(np.empty((len(ids), 0), int), np.empty((len(ids), 0)))
    search = search or _candidates
    candidates = ids[search(subspaces, sizes, ids, min(count + _SPARE_CANDIDATES, len(ids) - 1), is_signed)]
    overlaps = np.empty(candidates.shape)
    for rows in slices(len(ids), 16 * candidates.shape[1] * subspaces[0].size):
        cosines = subspaces[candidates[rows]].astype(np.float64) @ subspaces[ids[rows], None].astype(np.float64).mT
        squares = (cosines * (np.abs(cosines) if is_signed else cosines)).sum((2, 3))
        overlaps[rows] = squares / np.maximum(sizes[candidates[rows]], sizes[ids[rows], None])
    order = np.argsort(-overlaps, axis=1, kind="stable")[:, :count]
    return Neighbours(*(np.take_along_axis(a, order, 1) for a in (candidates, overlaps)))


def _candidates(
    subspaces: Float[np.ndarray, "G b d"], sizes: np.ndarray, ids: np.ndarray, count: int, is_signed: bool
) -> Int[np.ndarray, "n count"]:
    """Places in `ids`. Each pair of tiles is multiplied once, and serves both."""
    (_, size, width), places = subspaces.shape, np.arange(len(ids))
    best, where = np.full((len(ids), count), -np.inf, np.float32), np.zeros((len(ids), count), int)

    def offer(rows: np.ndarray, columns: np.ndarray, overlaps: np.ndarray) -> None:
        pool = np.concatenate([best[rows], overlaps], axis=1)
        top = np.argpartition(pool, -count, axis=1)[:, -count:]
        where[rows] = np.where(top < count, np.take_along_axis(where[rows], top % count, 1), columns[0] + top - count)
        best[rows] = np.take_along_axis(pool, top, 1)

    step = max(1, _TILE_ROWS // size)
    tiles = np.split(places, range(step, len(ids), step))
    for number, rows in enumerate(tqdm(tiles, desc="Finding neighbours", delay=5, leave=False)):
        left = subspaces[ids[rows]].swapaxes(0, 1).reshape(-1, width)
        for columns in tiles[: number + 1]:
            cosines = left @ subspaces[ids[columns]].swapaxes(0, 1).reshape(-1, width).T
            cosines *= np.abs(cosines) if is_signed else cosines
            overlaps = cosines.reshape(size, -1).sum(0).reshape(len(rows), size, -1).sum(1)
            overlaps /= np.maximum(sizes[ids[rows], None], sizes[ids[columns]])
            if columns is rows:
                np.fill_diagonal(overlaps, -np.inf)
            else:
                offer(columns, rows, overlaps.T)
            offer(rows, columns, overlaps)
    return where
