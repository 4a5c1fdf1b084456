"""Applies an exported dictionary to raw activations."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import HEADER, DictionaryRecord, read_dictionary
from bsf_jax.formats.paths import PathLike, to_path

_WORKING_FLOATS = 2**24  # 64 MiB, however many tokens there are


class Codes(NamedTuple):
    """Each token's active blocks, strongest first, and its signed coordinates in them."""

    blocks: Int[np.ndarray, "N k"]
    coordinates: Float[np.ndarray, "N k b"]

    @property
    def norms(self) -> Float[np.ndarray, "N k"]:
        return np.linalg.norm(self.coordinates, axis=-1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dictionary(DictionaryRecord):
    def __repr__(self) -> str:
        num_blocks, size, width = self.frames.shape
        return f"Dictionary(G={num_blocks}, b={size}, d={width}, k={self.k}, site={self.site})"

    def encode(self, x: Float[np.ndarray, "N d"]) -> Codes:
        """Encodes every row, even those that training would have masked: `keeps` tells which."""
        x = self._checked(x)
        num_blocks, size, width = self.frames.shape
        codes = Codes(np.empty((len(x), self.k), np.int32), np.empty((len(x), self.k, size), np.float32))
        for rows in _slices(len(x), max(num_blocks * size, width)):
            with np.errstate(over="ignore", invalid="ignore"):
                normalized = self.normalization.apply(x[rows].astype(np.float32, copy=False))
                projections = (self.frames.reshape(-1, width) @ normalized.T).reshape(num_blocks, size, -1)
                energies = np.einsum("gbn,gbn->gn", projections, projections) * self.gain[:, None] ** 2
            finite = np.isfinite(energies[0])
            if not finite.all():
                raise BsfError(f"Row {rows.start + finite.argmin()} has NaN, inf or values too large to square.")
            codes.blocks[rows] = blocks = _top_k(energies, self.k)
            codes.coordinates[rows] = projections[blocks, :, np.arange(len(blocks))[:, None]] * self.gain[blocks, None]
        return codes

    def decode(self, codes: Codes) -> Float[np.ndarray, "N d"]:
        """The reconstruction, in the raw space."""
        blocks, coordinates = np.asarray(codes.blocks), np.asarray(codes.coordinates, np.float32)
        num_blocks, size, width = self.frames.shape
        if blocks.ndim != 2 or coordinates.shape != (*blocks.shape, size):
            raise BsfError(
                f"Codes must have shapes [N, k] and [N, k, {size}], not {blocks.shape} and {coordinates.shape}."
            )
        if blocks.size and not 0 <= blocks.min() <= blocks.max() < num_blocks:
            raise BsfError(f"Block ids must lie between 0 and {num_blocks - 1}.")
        x = np.empty((len(blocks), width), np.float32)
        active = blocks.shape[1] * size
        # Few tokens at a time, so that their frames are still in the cache when they are summed.
        for rows in _slices(len(blocks), 64 * active * width):
            count = len(blocks[rows])
            frames = self.frames[blocks[rows]].reshape(count, active, width)
            x[rows] = self.normalization.undo((coordinates[rows].reshape(count, 1, active) @ frames)[:, 0])
        return x

    def keeps(self, x: Float[np.ndarray, "N d"]) -> Bool[np.ndarray, " N"]:
        """The mask that training and evaluation used: false for norm outliers and rows of zeros."""
        x = self._checked(x)
        kept = np.empty(len(x), bool)
        for rows in _slices(*x.shape):
            with np.errstate(over="ignore"):
                kept[rows] = self.normalization.keeps(x[rows].astype(np.float32, copy=False))
        return kept

    def _checked(self, x: np.ndarray) -> Float[np.ndarray, "N d"]:
        x, width = np.asarray(x), self.frames.shape[2]
        if x.ndim != 2 or x.shape[1] != width:
            raise BsfError(f"Activations must have shape [N, {width}], not {x.shape}.")
        return x


def load_dictionary(path: PathLike) -> Dictionary:
    """Opens an export, or the workdir that holds one."""
    folder = to_path(path)
    return Dictionary(**vars(read_dictionary(folder / "export" if (folder / "export" / HEADER).exists() else folder)))


def _slices(count: int, floats_per_row: int) -> Iterator[slice]:
    step = max(1, _WORKING_FLOATS // max(1, floats_per_row))
    return (slice(start, start + step) for start in range(0, count, step))


def _top_k(energies: Float[np.ndarray, "G N"], k: int) -> Int[np.ndarray, "N k"]:
    """Largest first, with ties to the lower id. Only blocks that reach a cheap lower bound are sorted."""
    num_blocks, count = energies.shape
    groups = min(num_blocks, 4 * k)
    maxima = energies[: num_blocks // groups * groups].reshape(-1, groups, count).max(0)
    bound = np.partition(maxima, -k, axis=0)[-k]  # k groups reach it, so at least k blocks do
    blocks, tokens = np.divmod(np.flatnonzero(energies >= bound), count)
    order = np.lexsort((-energies[blocks, tokens], tokens))
    firsts = np.searchsorted(tokens[order], np.arange(count))
    return blocks[order[firsts[:, None] + np.arange(k)]]
