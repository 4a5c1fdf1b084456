"""Applies an exported dictionary to raw activations."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.hub import locate
from bsf_jax.formats.importers import read_any
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.token_codes import Codes

_WORKING_FLOATS = 2**24  # 64 MiB, however many tokens there are
_RIDGE = 1e-6  # blocks may share a direction, and then least squares has no one answer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dictionary(DictionaryRecord):
    def __repr__(self) -> str:
        num_blocks, size, width = self.frames.shape
        site = self.site.describe() if self.site else "an unknown site"
        return f"Dictionary({self.kind}, G={num_blocks}, b={size}, d={width}, k={self.k}, for {site})"

    def encode(self, x: Float[np.ndarray, "N d"]) -> Codes:
        """Encodes every row, even those that training would have masked: `keeps` tells which."""
        x = self._checked(x)
        num_blocks, size, width = self.frames.shape
        codes = Codes(np.empty((len(x), self.k or 0), np.int32), np.empty((len(x), self.k or 0, size), np.float32))
        for rows in slices(len(x), max(num_blocks * size, width)):
            projections, energies = self._project(x[rows], rows.start)
            if self.threshold is not None:
                energies *= energies > self.threshold[:, None] ** 2
                codes = widened(codes, max(1, np.count_nonzero(energies, axis=0).max()))
            blocks, tokens = _top_k(energies, codes.blocks.shape[1]), np.arange(energies.shape[1])[:, None]
            codes.coordinates[rows] = projections[blocks, :, tokens] * self.gain[blocks, None]
            if self.traits.is_rectified or self.traits.is_thresholded:
                blocks[energies[blocks, tokens] == 0] = -1
                codes.coordinates[rows][blocks < 0] = 0
            codes.blocks[rows] = blocks
            if self.traits.is_shrunk:
                codes.blocks[rows], codes.coordinates[rows] = shrunk(self, Codes(blocks, codes.coordinates[rows]))
        return codes

    def decode(self, codes: Codes) -> Float[np.ndarray, "N d"]:
        """The reconstruction, in the raw space."""
        blocks, coordinates = self._checked_codes(codes)
        x = np.empty((len(blocks), self.frames.shape[2]), np.float32)
        for rows, frames in self._active_frames(blocks):
            x[rows] = self.normalization.undo((coordinates[rows].reshape(len(frames), 1, -1) @ frames)[:, 0])
        return x

    def refit(self, x: Float[np.ndarray, "N d"], codes: Codes) -> Codes:
        """The same blocks, with the coordinates that reconstruct `x` best. An SAE's may then be negative."""
        x, (blocks, coordinates) = self._checked(x), self._checked_codes(codes)
        if len(x) != len(blocks):
            raise BsfError(f"There are {len(x)} activations, and codes for {len(blocks)}.")
        fitted = np.empty_like(coordinates)
        for rows, frames in self._active_frames(blocks):
            gram = frames @ frames.mT
            along = frames @ self.normalization.apply(x[rows].astype(np.float32))[..., None]
            squares = np.einsum("nii->ni", gram)
            squares += np.where(squares > 0, _RIDGE * squares, 1)
            fitted[rows] = np.linalg.solve(gram, along).reshape(fitted[rows].shape)
        return Codes(blocks, fitted)

    def keeps(self, x: Float[np.ndarray, "N d"]) -> Bool[np.ndarray, " N"]:
        """The mask that training and evaluation used: false for norm outliers and rows of zeros."""
        x = self._checked(x)
        kept = np.empty(len(x), bool)
        for rows in slices(*x.shape):
            with np.errstate(over="ignore"):
                kept[rows] = self.normalization.keeps(x[rows].astype(np.float32, copy=False))
        return kept

    @property
    def subspaces(self) -> Float[np.ndarray, "G b d"]:
        """The orthonormal rows nearest to the frames. They differ only where an imported decoder is not orthonormal."""
        return self._polar[1]

    @property
    def stretches(self) -> Float[np.ndarray, "G b b"]:
        """frames = stretches @ subspaces, so `code @ stretch` is a block's contribution in orthonormal coordinates."""
        return self._polar[0]

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " G"]:
        """Each block's dimensions: its rows that are not zeros."""
        return self.frames.any(-1).sum(1)

    @functools.cached_property
    def _polar(self) -> tuple[np.ndarray, np.ndarray]:
        grams = (self.frames @ self.frames.mT).astype(np.float64)
        if np.abs(grams - grams.round()).max() < 1e-4 and (np.abs(grams.round()) <= np.eye(grams.shape[1])).all():
            return grams.round().astype(np.float32), self.frames
        squares, axes = np.linalg.eigh(grams)
        roots = np.sqrt(np.where(squares > 1e-6 * squares[:, -1:], squares, 0))[:, None]
        inverse = (axes * np.divide(1, roots, where=roots > 0, out=np.zeros_like(roots))) @ axes.mT
        return ((axes * roots) @ axes.mT).astype(np.float32), inverse.astype(np.float32) @ self.frames

    def _project(self, x: np.ndarray, first_row: int) -> tuple[Float[np.ndarray, "G b N"], Float[np.ndarray, "G N"]]:
        """Every block's code before its gain, and its energy."""
        with np.errstate(over="ignore", invalid="ignore"):
            normalized = self.normalization.apply(x.astype(np.float32, copy=False))
            projections = (self.encoder_rows.reshape(-1, x.shape[1]) @ normalized.T).reshape(*self.frames.shape[:2], -1)
            if self.bias is not None:
                projections += (self.bias / self.gain[:, None])[..., None]
            finite = np.isfinite(np.square(projections[0]).sum(0))
            if self.traits.is_rectified:
                np.maximum(projections, 0, out=projections)
            energies = np.einsum("gbn,gbn->gn", projections, projections) * self.gain[:, None] ** 2
        if not finite.all():
            raise BsfError(f"Row {first_row + finite.argmin()} has NaN, inf or values too large to square.")
        return projections, energies

    def _active_frames(self, blocks: Int[np.ndarray, "N k"]) -> Iterator[tuple[slice, Float[np.ndarray, "n kb d"]]]:
        """Few tokens at a time, so that their frames are still in the cache when they are used."""
        for rows in slices(len(blocks), 64 * blocks.shape[1] * self.frames[0].size):
            frames = self.frames[blocks[rows]]
            frames[blocks[rows] < 0] = 0
            yield rows, frames.reshape(len(frames), -1, self.frames.shape[2])

    def _checked(self, x: np.ndarray) -> Float[np.ndarray, "N d"]:
        x, width = np.asarray(x), self.frames.shape[2]
        if x.ndim != 2 or x.shape[1] != width:
            raise BsfError(f"Activations must have shape [N, {width}], not {x.shape}.")
        return x

    def _checked_codes(self, codes: Codes) -> Codes:
        blocks, coordinates = np.asarray(codes.blocks), np.asarray(codes.coordinates, np.float32)
        num_blocks, size, _ = self.frames.shape
        if blocks.ndim != 2 or coordinates.shape != (*blocks.shape, size):
            raise BsfError(
                f"Codes must have shapes [N, k] and [N, k, {size}], not {blocks.shape} and {coordinates.shape}."
            )
        if blocks.size and not -1 <= blocks.min() <= blocks.max() < num_blocks:
            raise BsfError(f"Block ids must lie between 0 and {num_blocks - 1}, or be -1 for none.")
        return Codes(blocks, coordinates)


def load_dictionary(path: PathLike) -> Dictionary:
    """Opens an export, its workdir, or another tool's folder. A string may also name a Hugging Face repository."""
    return as_dictionary(read_any(locate(path)))


def as_dictionary(record: DictionaryRecord) -> Dictionary:
    return Dictionary(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)})


def widened(codes: Codes, slots: int) -> Codes:
    """With empty slots added, if it has fewer."""
    if (more := slots - codes.blocks.shape[1]) <= 0:
        return codes
    padding = [(0, 0), (0, more), (0, 0)]
    return Codes(np.pad(codes.blocks, padding[:2], constant_values=-1), np.pad(codes.coordinates, padding))


def shrunk(record: DictionaryRecord, codes: Codes) -> Codes:
    """Shortens each active block's code by its threshold, and puts the strongest first again."""
    assert record.threshold is not None
    is_active = codes.blocks >= 0
    norms = np.where(is_active, codes.norms, 1)
    new_norms = np.maximum(norms - record.threshold[codes.blocks], 0)
    coordinates = codes.coordinates * (new_norms / norms)[..., None]
    order = np.argsort(np.where(is_active, -new_norms, 1), axis=1, kind="stable")
    tokens = np.arange(len(order))[:, None]
    return Codes(codes.blocks[tokens, order], coordinates[tokens, order])


def slices(count: int, floats_per_row: int) -> Iterator[slice]:
    step = max(1, _WORKING_FLOATS // max(1, floats_per_row))
    return (slice(start, start + step) for start in range(0, count, step))


def _top_k(energies: Float[np.ndarray, "G N"], k: int) -> Int[np.ndarray, "N k"]:
    """Largest first, with ties to the lower id. Only blocks that reach a cheap lower bound are sorted."""
    num_blocks, count = energies.shape
    groups = min(num_blocks, 4 * k)
    maxima = energies[: num_blocks // groups * groups].reshape(-1, groups, count).max(0)
    bound = np.partition(maxima, -k, axis=0)[-k]  # k groups reach it, so at least k blocks do
    is_candidate = energies >= np.maximum(bound, np.finfo(np.float32).smallest_subnormal)
    is_candidate[:k] |= bound == 0  # of the many that tie at zero, only the first can be chosen
    blocks, tokens = np.divmod(np.flatnonzero(is_candidate), count)
    order = np.lexsort((-energies[blocks, tokens], tokens))
    firsts = np.searchsorted(tokens[order], np.arange(count))
    return blocks[order[firsts[:, None] + np.arange(k)]]
