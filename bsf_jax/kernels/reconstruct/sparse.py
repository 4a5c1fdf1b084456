"""The forward and backward pass over the chosen blocks alone, from three operations that a back end supplies.

With z = D_g x, the output's cotangent c, and u = D_g c, a chosen block's frame has the gradient
gain_g (z c^T + u x^T), and its gain has z . u.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Term = tuple[Float[Array, "B k b"], Float[Array, "B d"]]  # a code for each slot, and a vector for each token


class SparseOps(NamedTuple):
    """The three operations that a back end supplies."""

    project: Callable[..., Float[Array, "B k b"]]  # D_g x for each slot
    combine: Callable[..., Float[Array, "B d"]]  # the sum of D_g^T code over a token's slots
    accumulate: Callable[..., Float[Array, "G b d"]]  # the sum of code vector^T over a block's slots and the terms


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def reconstruct(
    ops: SparseOps,
    dtype: Any,
    frames: Float[Array, "G b d"],
    gain: Float[Array, " G"],
    blocks: Int[Array, "B k"],
    x: Float[Array, "B d"],
    emphasis: Float[Array, "B k"] | None,
) -> Float[Array, "B d"]:
    """Returns the sum of gain_g D_g^T D_g x over each token's blocks."""
    return _forward(ops, dtype, frames, gain, blocks, x, emphasis)[0]


def _forward(
    ops: SparseOps, dtype: Any, frames: Array, gain: Array, blocks: Array, x: Array, emphasis: Array | None
) -> tuple[Array, Any]:
    frames = frames.astype(dtype)
    gains = gain.at[blocks].get(mode="fill", fill_value=0)[..., None]
    z = ops.project(frames, blocks, x)
    return ops.combine(frames, blocks, gains * z), (frames, gains, blocks, x, z, emphasis)


def _backward(ops: SparseOps, dtype: Any, saved: Any, cotangent: Array) -> tuple[Array, Array, None, Array, None]:
    frames, gains, blocks, x, z, emphasis = saved
    u = ops.project(frames, blocks, cotangent)
    if emphasis is not None:
        gains *= jnp.where(jnp.arange(frames.shape[1]) == 0, 1, emphasis[..., None])
    return (
        ops.accumulate(len(frames), blocks, [(gains * z, cotangent.astype(dtype)), (gains * u, x.astype(dtype))]),
        jnp.zeros(len(frames)).at[blocks].add((z * u).sum(-1), mode="drop"),
        None,
        ops.combine(frames, blocks, gains * u),  # compiled away unless x has a gradient
        None,
    )


reconstruct.defvjp(_forward, _backward)


def reconstruct_untied(
    ops: SparseOps,
    dtype: Any,
    encoder: Float[Array, "G b d"],
    bias: Float[Array, "G b"],
    frames: Float[Array, "G b d"],
    blocks: Int[Array, "B k"],
    gates: Float[Array, "B k"],
    x: Float[Array, "B d"],
) -> Float[Array, "B d"]:
    """Returns the sum of gate * D_g^T (E_g x + bias_g) over each token's blocks."""
    codes = project(ops, dtype, encoder, blocks, x) + bias.at[blocks].get(mode="fill", fill_value=0)
    return combine(ops, dtype, frames, blocks, codes * gates[..., None])


def _bilinear(name: str, transpose: str) -> Callable[..., Array]:
    """Gives `project` or `combine` a gradient. Each is the other's transpose, and `accumulate` serves the rows."""

    def forward(ops: SparseOps, dtype: Any, rows: Array, blocks: Array, operand: Array) -> tuple[Array, Any]:
        rows = rows.astype(dtype)
        return getattr(ops, name)(rows, blocks, operand), (rows, blocks, operand)

    def backward(ops: SparseOps, dtype: Any, saved: Any, cotangent: Array) -> tuple[Array, None, Array]:
        rows, blocks, operand = saved
        codes, vectors = (cotangent, operand) if name == "project" else (operand, cotangent)
        of_rows = ops.accumulate(len(rows), blocks, [(codes, vectors.astype(dtype))])
        return of_rows, None, getattr(ops, transpose)(rows, blocks, cotangent)

    function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0], nondiff_argnums=(0, 1))
    function.defvjp(forward, backward)
    return function


project = _bilinear("project", transpose="combine")
combine = _bilinear("combine", transpose="project")
