"""Applies an exported dictionary to raw activations. For our own exports, it needs only NumPy and safetensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bsf_jax.analysis.selection import above, top_k
from bsf_jax.analysis.threads import in_parts
from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError
from bsf_jax.exchange.hub import locate
from bsf_jax.formats.dictionary import DictionaryRecord, find_export, read_dictionary
from bsf_jax.formats.paths import PathLike

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_WORKING_FLOATS = 2**24  # 64 MiB, however many tokens there are
_RIDGE = 1e-6  # blocks may share a direction, and then least squares has no one answer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dictionary(DictionaryRecord):
    """A trained dictionary, in NumPy. `load_dictionary` opens one, and `DictionaryRecord` lists its fields.

    Example:
        Two planes in four dimensions, of which a token uses one:

        >>> from bsf_jax.formats.normalization import Normalization
        >>> frames = np.eye(4, dtype=np.float32).reshape(2, 2, 4)
        >>> unchanged = Normalization(mean=np.zeros(4), scale=1.0, max_norm=np.inf)
        >>> dictionary = Dictionary(frames, np.ones(2), unchanged, k=1, site=None, config={}, metrics={})
        >>> codes = dictionary.encode([[1, 0, 3, -4]])
        >>> codes.blocks.tolist(), codes.coordinates.tolist()
        ([[1]], [[[3.0, -4.0]]])
        >>> dictionary.decode(codes).tolist()
        [[0.0, 0.0, 3.0, -4.0]]
    """

    def __repr__(self) -> str:
        num_blocks, size, width = self.frames.shape
        site = self.site.describe() if self.site else "an unknown site"
        return f"Dictionary({self.kind}, G={num_blocks}, b={size}, d={width}, k={self.k}, for {site})"

    def encode(self, x: Float[np.ndarray, "N d"]) -> Codes:
        """Returns each token's active blocks, strongest first, and its coordinates inside them.

        Args:
            x: Raw activations. Every row is encoded, even one that training would have masked: see `keeps`.
        """
        x = self._checked(x)
        num_blocks, size, width = self._ranking_rows.shape
        pieces = list(slices(max(1, len(x)), max(num_blocks * size, width)))
        # Every piece uses the same memory for its projections and scores, since fresh memory is slow to fault in.
        memory = np.empty(num_blocks * (size + 1) * len(x[pieces[0]]), np.float32)
        if self.k is None:
            return Codes.join([self._encode_piece(x[rows], rows.start, memory) for rows in pieces])
        shape = len(x), self.k, self.frames.shape[1]
        codes = Codes(np.empty(shape[:2], np.int32), np.empty(shape, np.float32))
        for rows in pieces:
            codes.blocks[rows], codes.coordinates[rows] = self._encode_piece(x[rows], rows.start, memory)
        return codes

    def decode(self, codes: Codes) -> Float[np.ndarray, "N d"]:
        """Returns the reconstruction, as raw activations.

        Args:
            codes: From `encode`. They may have been edited, and a block of -1 is an empty slot.
        """
        blocks, coordinates = self._checked_codes(codes)
        x = np.empty((len(blocks), self.frames.shape[2]), np.float32)
        for rows, frames in self._active_frames(blocks):
            x[rows] = self.normalization.undo((coordinates[rows].reshape(len(frames), 1, -1) @ frames)[:, 0])
        return x

    def refit(self, x: Float[np.ndarray, "N d"], codes: Codes) -> Codes:
        """Returns the same blocks, with the coordinates that reconstruct `x` best. An SAE's may then be negative.

        Args:
            x: Raw activations.
            codes: Their codes, from `encode`.
        """
        x = self._checked(x)
        blocks, coordinates = self._checked_codes(codes)
        if len(x) != len(blocks):
            raise BsfError(f"There are {len(x)} activations, and codes for {len(blocks)}.")
        fitted = np.empty_like(coordinates)
        for rows, frames in self._active_frames(blocks):
            gram = frames @ frames.mT
            projections = frames @ self.normalization.apply(x[rows].astype(np.float32))[..., None]
            diagonal = np.einsum("nii->ni", gram)  # a view, so the next line changes `gram`
            diagonal += np.where(diagonal > 0, _RIDGE * diagonal, 1)
            fitted[rows] = np.linalg.solve(gram, projections).reshape(fitted[rows].shape)
        return Codes(blocks, fitted)

    def keeps(self, x: Float[np.ndarray, "N d"]) -> Bool[np.ndarray, " N"]:
        """Returns the mask that training and evaluation use. It is false for norm outliers and rows of zeros.

        Args:
            x: Raw activations.
        """
        x = self._checked(x)
        kept = np.empty(len(x), bool)
        for rows in slices(*x.shape):
            with np.errstate(over="ignore"):
                kept[rows] = self.normalization.keeps(x[rows].astype(np.float32, copy=False))
        return kept

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " G"]:
        """Each block's dimensions: its rows that are not zeros."""
        return self.frames.any(-1).sum(1)

    @property
    def subspaces(self) -> Float[np.ndarray, "G b d"]:
        """The orthonormal rows nearest to the frames. They differ only where an imported decoder is not orthonormal."""
        return self._polar[1]

    @property
    def stretches(self) -> Float[np.ndarray, "G b b"]:
        """frames = stretches @ subspaces, so `code @ stretch` is a block's contribution in orthonormal coordinates."""
        return self._polar[0]

    @functools.cached_property
    def _polar(self) -> tuple[np.ndarray, np.ndarray]:
        """The polar decomposition of each frame."""
        grams = (self.frames @ self.frames.mT).astype(np.float64)
        rounded = grams.round()
        if np.abs(grams - rounded).max() < 1e-4 and (np.abs(rounded) <= np.eye(grams.shape[1])).all():
            return rounded.astype(np.float32), self.frames
        squares, axes = np.linalg.eigh(grams)
        roots = np.sqrt(np.where(squares > 1e-6 * squares[:, -1:], squares, 0))[:, None]
        inverse = (axes * np.divide(1, roots, where=roots > 0, out=np.zeros_like(roots))) @ axes.mT
        return ((axes * roots) @ axes.mT).astype(np.float32), inverse.astype(np.float32) @ self.frames

    @property
    def _ranking_rows(self) -> Float[np.ndarray, "G r d"]:
        """The rows that decide each block's rank."""
        return self.frames[:, :1] if self.traits.is_anchored else self.encoder_rows

    def _encode_piece(self, raw: np.ndarray, first_row: int, memory: Float[np.ndarray, " floats"]) -> Codes:
        """Applies the kind's rule of selection. The classes in `bsf_jax.model` hold the same rules for the devices."""
        x = self._normalized(raw, first_row)
        projections, scores = self._score(x, memory)
        if self.threshold is not None:
            blocks = above(scores, np.abs(self.threshold) if self._is_one_sided else self.threshold**2, self.k)
        else:
            assert self.k is not None
            blocks = top_k(scores, self.k, keeps_zeros=not self._is_one_sided)

        coordinates = projections[blocks, :, np.arange(len(x))[:, None]]
        if self.traits.is_anchored:
            coordinates = np.dstack([coordinates, self._after_anchors(blocks, x)])
        coordinates *= np.where(blocks >= 0, self.gain[blocks], 0)[..., None]
        codes = Codes(blocks, coordinates)
        if self.traits.is_shrunk and self.threshold is not None:
            norms = np.where(blocks >= 0, codes.norms, 1)
            codes.coordinates[:] *= np.maximum(1 - self.threshold[blocks] / norms, 0)[..., None]
        return codes.strongest_first() if self.traits.is_shrunk or self.traits.is_anchored else codes

    @property
    def _is_one_sided(self) -> bool:
        """Whether a block's score is one number of its code, which must be positive, and not its squared norm."""
        return self.traits.is_rectified or self.traits.is_anchored

    def _normalized(self, raw: np.ndarray, first_row: int) -> Float[np.ndarray, "N d"]:
        x = np.empty(raw.shape, np.float32)

        def normalize(part: slice) -> Bool[np.ndarray, " n"]:
            with np.errstate(over="ignore", invalid="ignore"):
                np.subtract(raw[part], self.normalization.mean, out=x[part], dtype=np.float32)
                x[part] *= self.normalization.scale
                return np.isfinite(np.vecdot(x[part], x[part]))

        is_finite = np.concatenate(in_parts(normalize, len(x), self.frames.shape[2]))
        if not is_finite.all():
            raise BsfError(f"Row {first_row + is_finite.argmin()} has NaN, inf or values too large to square.")
        return x

    def _score(
        self, x: Float[np.ndarray, "N d"], memory: Float[np.ndarray, " floats"]
    ) -> tuple[Float[np.ndarray, "G r N"], Float[np.ndarray, "G N"]]:
        """Returns the values of the rows that rank each block, before its gain, and its score. Both lie in `memory`."""
        num_blocks, size, width = self._ranking_rows.shape
        table = memory[: num_blocks * (size + 1) * len(x)].reshape(num_blocks * (size + 1), len(x))
        scores = table[:num_blocks]
        products = np.matmul(self._ranking_rows.reshape(-1, width), x.T, out=table[num_blocks:])
        projections = products.reshape(num_blocks, size, len(x))
        gain = self.gain.astype(np.float32)[:, None]

        def score(part: slice) -> None:
            if self.bias is not None:
                projections[part] += (self.bias[part] / gain[part])[..., None]
            if self._is_one_sided:
                np.multiply(projections[part, 0], gain[part], out=scores[part])
            else:
                np.einsum("grn,grn->gn", projections[part], projections[part], out=scores[part])
                scores[part] *= gain[part] ** 2

        in_parts(score, num_blocks, projections[0].size)
        return projections, scores

    def _after_anchors(self, blocks: Int[np.ndarray, "N k"], x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N k r"]:
        """Returns the values of each chosen block's other rows, before its gain."""

        def project(part: slice) -> Float[np.ndarray, "n k r"]:
            return np.vecdot(self.frames[blocks[part], 1:], x[part, None, None])

        return np.concatenate(in_parts(project, len(x), blocks.shape[1] * self.frames[0].size))

    def _active_frames(self, blocks: Int[np.ndarray, "N k"]) -> Iterator[tuple[slice, Float[np.ndarray, "n kb d"]]]:
        """Yields the frames of a few tokens at a time, so that they are still in the cache when they are used."""
        for rows in slices(len(blocks), 64 * blocks.shape[1] * self.frames[0].size):
            frames = self.frames[blocks[rows]]
            frames[blocks[rows] < 0] = 0
            yield rows, frames.reshape(len(frames), -1, self.frames.shape[2])

    def _checked(self, x: np.ndarray) -> Float[np.ndarray, "N d"]:
        width = self.frames.shape[2]
        try:
            x = np.asarray(x)
        except (TypeError, ValueError, RuntimeError) as error:  # as for a PyTorch tensor on a GPU, or with a gradient
            raise BsfError(f"x must be an array of activations that NumPy can read: {error}") from None
        if not np.can_cast(x.dtype, np.float32, "same_kind"):
            raise BsfError(f"x must hold activations, which are real numbers. It holds {x.dtype}.")
        if x.ndim != 2 or x.shape[1] != width:
            raise BsfError(f"x must have a row for each token, and so shape [N, {width}], not {x.shape}.")
        return x

    def _checked_codes(self, codes: Codes) -> Codes:
        if not hasattr(codes, "blocks") or not hasattr(codes, "coordinates"):
            raise BsfError(f"codes must be the Codes that `encode` returns, not {type(codes).__name__}.")
        blocks = np.asarray(codes.blocks)
        coordinates = np.asarray(codes.coordinates, np.float32)
        num_blocks, size, _ = self.frames.shape
        if blocks.ndim != 2 or coordinates.shape != (*blocks.shape, size):
            raise BsfError(
                f"Codes must have shapes [N, k] and [N, k, {size}], not {blocks.shape} and {coordinates.shape}."
            )
        if blocks.dtype.kind not in "iu" or (blocks.size and not -1 <= blocks.min() <= blocks.max() < num_blocks):
            raise BsfError(f"Block ids must be whole numbers between 0 and {num_blocks - 1}, or -1 for none.")
        return Codes(blocks, coordinates)


def load_dictionary(path: PathLike) -> Dictionary:
    """Opens a dictionary.

    Args:
        path: An export, the workdir that holds it, a folder of codes, or another tool's folder. A string may also name
            a repository on the Hugging Face Hub, as `owner/repository[@revision][/folder]`.
    """
    location = locate(path)
    if export := find_export(location):
        return as_dictionary(read_dictionary(export))

    from bsf_jax.exchange.importers import read_any

    return as_dictionary(read_any(location))


def as_dictionary(record: DictionaryRecord) -> Dictionary:
    """Returns a record as a dictionary that can encode."""
    return Dictionary(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)})


def slices(count: int, floats_per_row: int) -> Iterator[slice]:
    """Yields slices of `count` rows, each short enough for its working arrays to take 64 MiB."""
    step = max(1, _WORKING_FLOATS // max(1, floats_per_row))
    return (slice(start, start + step) for start in range(0, count, step))
