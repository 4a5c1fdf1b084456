"""The reference: every block's code times a mask, differentiated by autodiff. It is all matmuls, which TPUs like."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.kernels.energy.xla import by_row
from bsf_jax.kernels.matmul import matmul


def reconstruct(
    dtype: Any,
    frames: Float[Array, "G b d"],
    gain: Float[Array, " G"],
    blocks: Int[Array, "B k"],
    x: Float[Array, "B d"],
    emphasis: Float[Array, "B k"] | None,
) -> Float[Array, "B d"]:
    """Returns the sum of gain_g D_g^T D_g x over each token's blocks."""
    num_blocks, size, _ = frames.shape
    directions = by_row(frames)
    gains = jnp.where(_holds(blocks, num_blocks).any(1), gain, 0)
    projections = _matmul(dtype, x, directions.T, None)
    weights = None
    if emphasis is not None:
        of_later_rows = jnp.tile(_by_block(emphasis, blocks, num_blocks), size - 1)
        weights = jnp.concatenate([jnp.ones_like(gains), of_later_rows], axis=1)
        projections = _scale_gradient(projections, weights)
    return _matmul(dtype, projections * jnp.tile(gains, size), directions, weights)


def reconstruct_untied(
    dtype: Any,
    encoder: Float[Array, "G b d"],
    bias: Float[Array, "G b"],
    frames: Float[Array, "G b d"],
    blocks: Int[Array, "B k"],
    gates: Float[Array, "B k"],
    x: Float[Array, "B d"],
) -> Float[Array, "B d"]:
    """Returns the sum of gate * D_g^T (E_g x + bias_g) over each token's blocks."""
    gate_of_each_row = jnp.tile(_by_block(gates, blocks, len(frames)), frames.shape[1])
    codes = (_matmul(dtype, x, by_row(encoder).T, None) + bias.T.ravel()) * gate_of_each_row
    return _matmul(dtype, codes, by_row(frames), None)


def _holds(blocks: Int[Array, "B k"], num_blocks: int) -> Bool[Array, "B k G"]:
    """Returns which block each slot holds. It is a comparison, since a TPU scatters one element at a time."""
    return blocks[:, :, None] == jnp.arange(num_blocks)


def _by_block(values: Float[Array, "B k"], blocks: Int[Array, "B k"], num_blocks: int) -> Float[Array, "B G"]:
    return jnp.where(_holds(blocks, num_blocks), values[..., None], 0).sum(1)


@jax.custom_jvp
def _scale_gradient(values: Array, weights: Array) -> Array:
    return values


_scale_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[1]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(
    dtype: Any, left: Float[Array, "m n"], right: Float[Array, "n p"], weights: Float[Array, "m n"] | None
) -> Float[Array, "m p"]:
    """A matmul whose gradient rounds to `dtype` too. Autodiff would use float32, and so no tensor cores.

    In the gradient of `right`, the elements of `left` count by their `weights`.
    """
    return matmul(left, right, dtype)


def _forward(dtype: Any, left: Array, right: Array, weights: Array | None) -> tuple[Array, tuple[Array, Array]]:
    weighted = left if weights is None else left * weights
    return matmul(left, right, dtype), (weighted.astype(dtype), right.astype(dtype))


def _backward(dtype: Any, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    left, right = saved
    return matmul(cotangent, right.T, dtype), matmul(left.T, cotangent, dtype), None


_matmul.defvjp(_forward, _backward)
