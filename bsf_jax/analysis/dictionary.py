"""Applies an exported dictionary to raw activations. For our own exports, it needs only NumPy and safetensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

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

    def encode(self, x: Float[np.ndarray, "N d"]) -> Codes:
        """Returns each token's active blocks, strongest first, and its coordinates inside them.

        Args:
            x: Raw activations. Every row is encoded, even one that training would have masked: see `keeps`.
        """
        x = self._checked(x)
        num_blocks, size, width = self.frames.shape
        # A token needs every block's scored rows and its score, and then one chosen frame at a time.
        floats_per_token = num_blocks * ((self.rule.rows or size) + 1) + size * width
        return Codes.join([self._encode(x[rows], rows.start) for rows in slices(max(1, len(x)), floats_per_token)])

    def decode(self, codes: Codes) -> Float[np.ndarray, "N d"]:
        """Returns the reconstruction, as raw activations.

        Args:
            codes: From `encode`. They may have been edited, and a block of -1 is an empty slot.
        """
        blocks, coordinates = self._checked_codes(codes)
        x = np.empty((len(blocks), self.frames.shape[2]), np.float32)
        for rows, frames in self._active_frames(blocks):
            x[rows] = self.output_normalization.undo((coordinates[rows].reshape(len(frames), 1, -1) @ frames)[:, 0])
        return x

    def refit(self, x: Float[np.ndarray, "N d"], codes: Codes) -> Codes:
        """Returns the same blocks, with the coordinates that reconstruct `x` best. An SAE's may then be negative.

        Args:
            x: The raw activations to reconstruct.
            codes: Their codes, from `encode`.
        """
        x = self._checked(x)
        blocks, coordinates = self._checked_codes(codes)
        if len(x) != len(blocks):
            raise BsfError(f"There are {len(x)} activations, and codes for {len(blocks)}.")
        fitted = np.empty_like(coordinates)
        for rows, frames in self._active_frames(blocks):
            gram = frames @ frames.mT
            projections = frames @ self.output_normalization.apply(x[rows].astype(np.float32))[..., None]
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

    def _encode(self, raw: Float[np.ndarray, "N d"], first_row: int) -> Codes:
        """Follows the rule. The rows that do not count in a score are computed only for the chosen blocks."""
        with np.errstate(over="ignore", invalid="ignore"):
            x = self.normalization.apply(raw.astype(np.float32)).astype(np.float32, copy=False)
            is_finite = np.isfinite(np.vecdot(x, x))
        if not is_finite.all():
            raise BsfError(f"Row {first_row + is_finite.argmin()} has NaN, inf or values too large to square.")

        scored_rows = self.encoder_rows[:, : self.rule.rows]
        num_blocks, count, width = scored_rows.shape
        gain = self.gain[:, None]
        bias = np.zeros(self.frames.shape[:2], np.float32) if self.bias is None else self.bias
        z = (x @ scored_rows.reshape(-1, width).T).reshape(len(x), num_blocks, count)
        z *= gain.repeat(count, axis=1)
        z += bias[:, :count]
        blocks = self.rule.choose(z, self.k, self.threshold)

        chosen = np.empty((*blocks.shape, self.frames.shape[1]), np.float32)
        chosen[..., :count] = z[np.arange(len(x))[:, None], blocks]
        for slot, ids in enumerate(blocks.T):
            other_rows = self.encoder_rows[ids, count:]
            chosen[:, slot, count:] = gain[ids] * np.vecdot(other_rows, x[:, None]) + bias[ids, count:]
        return self.rule.codes(blocks, chosen, self.threshold)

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
        codes = Codes(np.asarray(codes.blocks), np.asarray(codes.coordinates, np.float32))
        codes.check(*self.frames.shape[:2])
        if codes.blocks.ndim != 2:
            raise BsfError(
                f"codes.blocks must have a row for each token, and so shape [N, k], not {codes.blocks.shape}."
            )
        return codes


def load_dictionary(path: PathLike) -> Dictionary:
    """Opens a dictionary.

    Args:
        path: An export, the workdir that holds it, a folder of codes, or another tool's folder. A string may also name
            a repository on the Hugging Face Hub, as `owner/repository[@revision][/folder]`.
    """
    location = locate(path)
    if export := find_export(location):
        record = read_dictionary(export)
    else:
        from bsf_jax.exchange.tools import read_any  # our own exports need none of what this imports

        record = read_any(location)
    return Dictionary(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)})


def slices(count: int, floats_per_row: int) -> Iterator[slice]:
    """Yields slices of `count` rows, each short enough for its working arrays to take 64 MiB."""
    step = max(1, _WORKING_FLOATS // max(1, floats_per_row))
    return (slice(start, start + step) for start in range(0, count, step))
