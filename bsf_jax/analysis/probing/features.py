"""A linear probe and its inputs. A unit is what a probe takes or leaves whole: a block, a latent, or one dimension.

N is the number of tokens, G the number of units, and b the number of coordinates in each.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from bsf_jax.analysis.dictionary import slices
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.windows import edges_of, ranges

FEWEST_ACTIVE_TOKENS = 10  # a block that is active on fewer tokens is never chosen
_SMALLEST_VARIANCE = 1e-6  # as a share of the unit's energy; anything less is rounding error

Choices = dict[int, Int[np.ndarray, " n"]]  # for each budget, the units chosen


class Units(abc.ABC):
    """The coordinates of G units on N tokens."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """(N, G, b)."""

    @property
    @abc.abstractmethod
    def second_moments(self) -> Float[np.ndarray, "G b b"]:
        """The mean outer product of each unit's coordinates, over all tokens. An inactive unit counts as zeros."""

    @abc.abstractmethod
    def columns(self, chosen: Int[np.ndarray, " n"], maps: Float[np.ndarray, "n b c"]) -> Any:
        """Returns a design matrix [N, n * c], dense or sparse: each chosen unit's coordinates times its map."""

    @abc.abstractmethod
    def weighted_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G b"]:
        """Returns each unit's coordinates, summed over the tokens with these weights."""

    @functools.cached_property
    def whitening(self) -> Float[np.ndarray, "G b b"]:
        """A matrix for each unit that gives its coordinates the identity as their covariance.

        A penalty on whitened weights treats a block's weak directions like its strong ones.
        A direction with no variance gets a column of zeros, so no probe reads it.
        """
        num_tokens = self.shape[0]
        means = self.weighted_sums(np.full(num_tokens, 1 / num_tokens))
        covariances = self.second_moments - means[:, :, None] * means[:, None]
        variances, axes = np.linalg.eigh(covariances)
        energies = np.einsum("gbb->g", self.second_moments)
        is_usable = (variances > _SMALLEST_VARIANCE * energies[:, None]) & self._is_common()[:, None]
        inverse_deviations = np.where(is_usable, variances, np.inf) ** -0.5
        return axes * inverse_deviations[:, None]

    def whitened_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G b"]:
        """Returns `weighted_sums` in whitened coordinates."""
        return np.einsum("gb,gbc->gc", self.weighted_sums(weights), self.whitening)

    def _is_common(self) -> np.ndarray:
        """Says which units are active on enough tokens to be fitted."""
        return np.ones(self.shape[1], bool)


@dataclasses.dataclass(frozen=True, eq=False)
class DenseUnits(Units):
    """Units with one coordinate each, which every token has: the columns of a matrix."""

    values: Float[np.ndarray, "N G"]
    deviations: Float[np.ndarray, " G"] | float = 1.0  # what each column was divided by

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.values.shape[0], self.values.shape[1], 1

    @functools.cached_property
    def second_moments(self) -> Float[np.ndarray, "G 1 1"]:
        squares = np.zeros(self.values.shape[1])
        for rows in slices(*self.values.shape):
            squares += np.square(self.values[rows], dtype=np.float64).sum(0)
        return squares[:, None, None] / len(self.values)

    def columns(self, chosen: Int[np.ndarray, " n"], maps: Float[np.ndarray, "n 1 1"]) -> Float[np.ndarray, "N n"]:
        return self.values[:, chosen].astype(np.float64) * maps[:, 0, 0]

    def weighted_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G 1"]:
        sums = weights.astype(np.float32) @ self.values
        return sums[:, None].astype(np.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class SparseUnits(Units):
    """A dictionary's blocks or latents. An entry is one active block on one token, and entries are sorted by block."""

    num_tokens: int
    edges: Int[np.ndarray, " G+1"]  # block g has the entries from edges[g] to edges[g + 1]
    tokens: Int[np.ndarray, " entries"]
    coordinates: Float[np.ndarray, "entries b"]

    @classmethod
    def of_codes(cls, codes: PackedCodes, num_blocks: int, rows: Int[np.ndarray, " N"]) -> "SparseUnits":
        """Takes these rows of the codes, and sorts their entries by block."""
        entries = ranges(codes.edges[rows], codes.edges[rows + 1])
        # SciPy's change from rows to columns is a counting sort, which takes linear time.
        by_token = (entries, codes.blocks[entries], edges_of(codes.counts[rows]))
        by_block = scipy.sparse.csr_array(by_token, (len(rows), num_blocks)).tocsc()
        return cls(len(rows), by_block.indptr, by_block.indices, codes.coordinates.take(by_block.data, axis=0))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.num_tokens, len(self.edges) - 1, self.coordinates.shape[1]

    def block(self, block: int) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, "n b"]]:
        """Returns the tokens on which a block is active, and its coordinates on them."""
        entries = slice(self.edges[block], self.edges[block + 1])
        return self.tokens[entries], self.coordinates[entries].astype(np.float64)

    @functools.cached_property
    def second_moments(self) -> Float[np.ndarray, "G b b"]:
        num_tokens, num_blocks, size = self.shape
        sums = np.empty((num_blocks, size, size))
        for block in range(num_blocks):
            _, coordinates = self.block(block)
            sums[block] = coordinates.T @ coordinates
        return sums / num_tokens

    def columns(self, chosen: Int[np.ndarray, " n"], maps: Float[np.ndarray, "n b c"]) -> Any:
        values = []  # of each column, where it is not zero
        rows = []
        for block, block_map in zip(chosen, maps, strict=True):
            tokens, coordinates = self.block(block)
            for column in (coordinates @ block_map).T:
                values.append(column)
                rows.append(tokens)
        column_edges = edges_of(np.array([len(column) for column in values]))
        by_column = (np.concatenate(values), np.concatenate(rows), column_edges)
        return scipy.sparse.csc_array(by_column, (self.num_tokens, len(values))).tocsr()

    def weighted_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G b"]:
        # Row g of this [G, entries] matrix holds the weights of block g's entries, so one product gives all the sums.
        entry_weights = weights.astype(np.float32).take(self.tokens)
        by_block = (entry_weights, self._entry_numbers, self.edges.astype(self._entry_numbers.dtype))
        summing = scipy.sparse.csr_array(by_block, (self.shape[1], len(self.tokens)))
        return (summing @ self.coordinates).astype(np.float64)

    def _is_common(self) -> np.ndarray:
        return np.diff(self.edges) >= FEWEST_ACTIVE_TOKENS

    @functools.cached_property
    def _entry_numbers(self) -> Int[np.ndarray, " entries"]:
        count = len(self.tokens)
        return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


class LinearProbe(NamedTuple):
    """A weighted sum of a few units' coordinates, plus an intercept. For a logistic regression, it is the log odds."""

    units: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, "n b"]  # on the coordinates as they are, not whitened
    intercept: float

    def to_json(self) -> dict[str, Any]:
        """Returns the probe as plain lists and numbers."""
        return {"units": self.units.tolist(), "weights": self.weights.tolist(), "intercept": self.intercept}


def predict(probes: Sequence[LinearProbe], inputs: Units) -> Float[np.ndarray, "N probes"]:
    """Returns each probe's sum for each token."""
    sums = [inputs.columns(units, weights[..., None]).sum(1) + intercept for units, weights, intercept in probes]
    return np.column_stack(sums)
