"""Geometry of frames: b orthonormal rows that stand for the subspace which they span."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.matmul import matmul

_LARGEST_SPELT_OUT = 8


def tangent(frames: Float[Array, "G b d"], moves: Float[Array, "G b d"]) -> Float[Array, "G b d"]:
    """The part of `moves` that leaves each subspace. The rest would only stretch or spin its frame."""
    return moves - _mix(_overlaps(moves, frames), frames)


def orthonormalize(rows: Float[Array, "G b d"], ridge: Float[Array, ""] | float = 1e-30) -> Float[Array, "G b d"]:
    """Cholesky QR. It is exact for rows that are far from parallel, as after a tangent step. Zeros stay."""
    return _mix(_inverse_cholesky(_overlaps(rows, rows) + ridge * jnp.eye(rows.shape[1])), rows)


def span(rows: Float[Array, "G b d"]) -> Float[Array, "G b d"]:
    """Frames for any independent rows. The ridge keeps early passes finite, and each pass spreads the rows further."""
    unit = rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)
    ridges = jnp.array([1e-4, 1e-4, 0, 0])
    return jax.lax.scan(lambda frames, ridge: (orthonormalize(frames, ridge), None), unit, ridges)[0]


def orthonormality_error(frames: Float[Array, "G b d"]) -> Float[Array, ""]:
    """Of the rows that are not zeros."""
    return jnp.abs(_overlaps(frames, frames) - jnp.eye(frames.shape[1]) * frames.any(-1, keepdims=True)).max()


def sizes(frames: Float[Array, "G b d"]) -> Int[Array, " G"]:
    return frames.any(-1).sum(1)


def _overlaps(left: Float[Array, "G b d"], right: Float[Array, "G b d"]) -> Float[Array, "G b b"]:
    """left @ right.mT. A row at a time, since a batched matmul would first repack all of its thin operands."""
    if right.shape[1] > _LARGEST_SPELT_OUT:
        return matmul(left, right.mT)
    return jnp.stack(
        [jnp.einsum("gbd,gd->gb", left, row, precision="highest") for row in jnp.unstack(right, axis=1)], axis=2
    )


def _mix(weights: Float[Array, "G b b"], rows: Float[Array, "G b d"]) -> Float[Array, "G b d"]:
    """weights @ rows. For small blocks it is spelt out, so that XLA fuses it with its neighbours."""
    size = rows.shape[1]
    if size > _LARGEST_SPELT_OUT:
        return matmul(weights, rows)
    return sum(
        (weights[:, :, row, None] * rows[:, None, row] for row in range(1, size)), weights[:, :, :1] * rows[:, :1]
    )


def _inverse_cholesky(gram: Float[Array, "G b b"]) -> Float[Array, "G b b"]:
    """Eliminates on [gram | I], for all blocks at once. Solver libraries take small matrices one by one."""
    size = gram.shape[1]
    index = jnp.arange(size)[:, None]

    def eliminate(row: Array, table: Array) -> Array:
        pivot = (table[:, row] * jax.lax.rsqrt(table[:, row, row, None]))[:, None]
        return jnp.where(index == row, pivot, jnp.where(index > row, table - pivot.mT[:, :size] * pivot, table))

    table = jnp.concatenate([gram, jnp.broadcast_to(jnp.eye(size), gram.shape)], axis=2)
    return jax.lax.fori_loop(0, size, eliminate, table)[:, :, size:]
