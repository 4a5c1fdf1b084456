"""Geometry of frames: b orthonormal rows that stand for the subspace which they span."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from bsf_jax.devices.mesh import BY_BLOCK, on_each_shard
from bsf_jax.kernels.matmul import matmul
from bsf_jax.kernels.tiling import largest_tile

_LARGEST_SPELT_OUT = 8  # up to this block size, a product is faster written out row by row than as a matmul
_PIECES = 16


def tangent(
    frames: Float[Array, "G b d"], moves: Float[Array, "G b d"], is_ordered: bool = False
) -> Float[Array, "G b d"]:
    """Returns the part of `moves` that leaves each subspace. The rest would only stretch or spin its frame.

    If the rows are ordered, a spin matters. Each row then also keeps its move towards the rows after it.
    """
    overlaps = _overlaps(moves, frames)
    return moves - _mix(jnp.tril(overlaps) if is_ordered else overlaps, frames)


def orthonormalize(rows: Float[Array, "G b d"], ridge: Float[Array, ""] | float = 1e-30) -> Float[Array, "G b d"]:
    """Makes each block's rows orthonormal, by Cholesky QR. Rows of zeros stay zeros.

    It is exact for rows that are far from parallel, as they are after a step of training.
    """
    return _mix(_inverse_cholesky(_overlaps(rows, rows) + ridge * jnp.eye(rows.shape[1])), rows)


def span(rows: Float[Array, "G b d"]) -> Float[Array, "G b d"]:
    """Returns orthonormal frames that span any independent rows, even nearly parallel ones.

    Each pass spreads the rows further apart. A ridge keeps the first two finite. Rows of zeros stay zeros.
    """
    unit = rows / jnp.maximum(jnp.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)
    ridges = jnp.array([1e-4, 1e-4, 1e-30, 1e-30])
    return jax.lax.scan(lambda frames, ridge: (orthonormalize(frames, ridge), None), unit, ridges)[0]


def span_on_mesh(rows: Float[Array, "G b d"], mesh: Mesh) -> Float[Array, "G b d"]:
    """Returns `span(rows)`, in place and a piece at a time. All at once, it would take more memory than a step does."""

    def on_shard(rows: Array) -> Array:
        size = largest_tile(len(rows), len(rows) // _PIECES)

        def one_piece(index: Array, rows: Array) -> Array:
            frames = span(jax.lax.dynamic_slice_in_dim(rows, index * size, size))
            return jax.lax.dynamic_update_slice_in_dim(rows, frames, index * size, 0)

        return jax.lax.fori_loop(0, len(rows) // size, one_piece, rows)

    return on_each_shard(on_shard, mesh, BY_BLOCK, BY_BLOCK)(rows)


def orthonormality_error(frames: Float[Array, "G b d"]) -> Float[Array, ""]:
    """Returns the largest entry of D D^T - I, over all blocks. Rows of zeros do not count."""
    return jnp.abs(_overlaps(frames, frames) - jnp.eye(frames.shape[1]) * frames.any(-1, keepdims=True)).max()


def sizes(frames: Float[Array, "G b d"]) -> Int[Array, " G"]:
    """Returns each block's dimensions, which are its rows that are not zeros."""
    return frames.any(-1).sum(1)


def _overlaps(left: Float[Array, "G b d"], right: Float[Array, "G b d"]) -> Float[Array, "G b b"]:
    """Returns left @ right.mT, a row at a time, since a batched matmul would first repack its thin operands."""
    if right.shape[1] > _LARGEST_SPELT_OUT:
        return matmul(left, right.mT)
    return jnp.stack(
        [jnp.einsum("gbd,gd->gb", left, row, precision="highest") for row in jnp.unstack(right, axis=1)], axis=2
    )


def _mix(weights: Float[Array, "G b b"], rows: Float[Array, "G b d"]) -> Float[Array, "G b d"]:
    """Returns weights @ rows. For small blocks it is spelt out, so that XLA fuses it with its neighbours."""
    size = rows.shape[1]
    if size > _LARGEST_SPELT_OUT:
        return matmul(weights, rows)
    return sum(
        (weights[:, :, row, None] * rows[:, None, row] for row in range(1, size)), weights[:, :, :1] * rows[:, :1]
    )


def _inverse_cholesky(gram: Float[Array, "G b b"]) -> Float[Array, "G b b"]:
    """Returns the inverse of each Cholesky factor, by Gaussian elimination on [gram | I].

    It treats all blocks at once. The solver libraries would take the small matrices one by one.
    """
    size = gram.shape[1]
    index = jnp.arange(size)[:, None]

    def eliminate(row: Array, table: Array) -> Array:
        pivot = (table[:, row] * jax.lax.rsqrt(table[:, row, row, None]))[:, None]
        return jnp.where(index == row, pivot, jnp.where(index > row, table - pivot.mT[:, :size] * pivot, table))

    table = jnp.concatenate([gram, jnp.broadcast_to(jnp.eye(size), gram.shape)], axis=2)
    return jax.lax.fori_loop(0, size, eliminate, table)[:, :, size:]
