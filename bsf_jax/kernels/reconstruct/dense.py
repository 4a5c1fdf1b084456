"""The reference: every block's code times a mask, differentiated by autodiff. It is all matmuls, which TPUs like."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.energy.reference import by_row
from bsf_jax.kernels.matmul import matmul


def reconstruct(
    dtype: Any,
    frames: Float[Array, "G b d"],
    gain: Float[Array, "G *b"],
    blocks: Int[Array, "B k"],
    x: Float[Array, "B d"],
) -> Float[Array, "B d"]:
    """Returns the sum of gain_g D_g^T D_g x over each token's blocks."""
    directions = by_row(frames)
    # A comparison for each slot, since a TPU scatters one element at a time.
    is_chosen = (blocks[:, :, None] == jnp.arange(len(frames))).any(1)
    gains = jnp.broadcast_to(gain.reshape(len(gain), -1), frames.shape[:2]).T.ravel()
    codes = _matmul(dtype, x, directions.T) * jnp.where(jnp.tile(is_chosen, frames.shape[1]), gains, 0)
    return _matmul(dtype, codes, directions)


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
    by_block = jnp.where(blocks[:, :, None] == jnp.arange(len(frames)), gates[..., None], 0).sum(1)
    codes = (_matmul(dtype, x, by_row(encoder).T) + bias.T.ravel()) * jnp.tile(by_block, frames.shape[1])
    return _matmul(dtype, codes, by_row(frames))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(dtype: Any, left: Float[Array, "m n"], right: Float[Array, "n p"]) -> Float[Array, "m p"]:
    """A matmul whose gradient rounds to `dtype` too. Autodiff would use float32, and so no tensor cores."""
    return matmul(left, right, dtype)


def _forward(dtype: Any, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(left, right, dtype), (left.astype(dtype), right.astype(dtype))


def _backward(dtype: Any, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = saved
    return matmul(cotangent, right.T, dtype), matmul(left.T, cotangent, dtype)


_matmul.defvjp(_forward, _backward)
