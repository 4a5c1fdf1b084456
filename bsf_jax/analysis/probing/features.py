"""What a probe may read: units of b columns each, for the tokens of one side of a split."""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

from bsf_jax.analysis.dictionary import slices
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.windows import edges_of, ranges

_FEWEST_USES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """Codes stay sparse, with a column for each block and a b-vector for each entry. The residual stream is dense."""

    entries: Any  # a CSC array [N, G] of places in `values`, or None
    values: Float[np.ndarray, "entries b"] | Float[np.ndarray, "N d"]

    @classmethod
    def of_codes(cls, codes: PackedCodes, num_blocks: int, rows: Int[np.ndarray, " n"]) -> "Units":
        places = ranges(codes.edges[rows], codes.edges[rows + 1])
        by_row = scipy.sparse.csr_array(
            (places, codes.blocks[places], edges_of(codes.counts[rows])), (len(rows), num_blocks)
        )
        by_block = by_row.tocsc()
        return cls(by_block, codes.coordinates.take(by_block.data, axis=0))

    @property
    def size(self) -> int:
        return 1 if self.entries is None else self.values.shape[1]

    def columns(self, units: Int[np.ndarray, " n"], maps: Float[np.ndarray, "n b c"]) -> Any:
        """[N, n * c]: each unit's values times its map."""
        if self.entries is None:
            return self.values[:, units].astype(np.float64) * maps[:, 0, 0]
        parts = [self.block(unit) for unit in units]
        values = np.concatenate(
            [(coordinates @ each).T.ravel() for (_, coordinates), each in zip(parts, maps, strict=True)]
        )
        rows = [rows for rows, _ in parts for _ in range(maps.shape[2])]
        edges = edges_of(np.array(list(map(len, rows))))
        return scipy.sparse.csc_array((values, np.concatenate(rows), edges), (self.entries.shape[0], len(rows))).tocsr()

    def block(self, unit: int) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, "n b"]]:
        span = slice(*self.entries.indptr[unit : unit + 2])
        return self.entries.indices[span], self.values[span].astype(np.float64)

    def weighted_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G b"]:
        if self.entries is None:
            return (weights.astype(np.float32) @ self.values)[:, None].astype(np.float64)
        by_entry = (
            weights.astype(np.float32).take(self.entries.indices),
            self._counting,
            self.entries.indptr.astype(self._counting.dtype),
        )
        return (scipy.sparse.csr_array(by_entry, (self.entries.shape[1], len(self.values))) @ self.values).astype(
            np.float64
        )

    def norms(self) -> "Units":
        return Units(self.entries, np.sqrt(np.einsum("nb,nb->n", self.values, self.values))[:, None])

    @functools.cached_property
    def second_moments(self) -> Float[np.ndarray, "G b b"]:
        """Over all tokens, active or not."""
        if self.entries is None:
            squares = sum((self.values[rows].astype(np.float64) ** 2).sum(0) for rows in slices(*self.values.shape))
            return np.reshape(squares, (-1, 1, 1)) / len(self.values)
        blocks = (self.block(unit)[1] for unit in range(self.entries.shape[1]))
        return np.stack([each.T @ each for each in blocks]) / self.entries.shape[0]

    @functools.cached_property
    def whitening(self) -> Float[np.ndarray, "G b b"]:
        """So that a block's quiet directions cost no more than its loud ones. It is zero for a unit too rare to fit."""
        count = len(self.values) if self.entries is None else self.entries.shape[0]
        means = self.weighted_sums(np.full(count, 1 / count))
        variances, axes = np.linalg.eigh(self.second_moments - means[:, :, None] * means[:, None])
        is_usable = variances > 1e-6 * np.einsum("gbb->g", self.second_moments)[:, None]
        if self.entries is not None:
            is_usable &= np.diff(self.entries.indptr)[:, None] >= _FEWEST_USES
        return axes * np.where(is_usable, np.maximum(variances, 1e-300) ** -0.5, 0)[:, None]

    def whitened_sums(self, weights: Float[np.ndarray, " N"]) -> Float[np.ndarray, "G b"]:
        return np.einsum("gb,gbc->gc", self.weighted_sums(weights), self.whitening)

    @functools.cached_property
    def _counting(self) -> Int[np.ndarray, " entries"]:
        return np.arange(len(self.values), dtype=np.int32 if len(self.values) < 2**31 else np.int64)
