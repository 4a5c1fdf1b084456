"""Energies by XLA's matmul. The three ways to get the codes differ only in how the dictionary lies in memory.

Each lays it out once, and returns a function that gives, for some tokens, an array of codes for each row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Encoder = Callable[[Float[Array, "B d"]], tuple[Float[Array, "B G"], ...]]


def reference(frames: Float[Array, "G b d"], dtype: Any) -> Encoder:
    """Uses the very matmul of dense decoding, so that XLA computes it only once."""
    directions = by_row(frames).astype(dtype)
    return lambda x: tuple(jnp.split(matmul(x, directions.T, dtype), frames.shape[1], axis=1))


def in_place(frames: Float[Array, "G b d"], dtype: Any) -> Encoder:
    """Reads the frames as they lie. On CPU, copying them into another order costs more than it saves."""
    directions = frames.astype(dtype).reshape(-1, frames.shape[2])
    return lambda x: jnp.unstack(matmul(x, directions.T, dtype).reshape(len(x), *frames.shape[:2]), axis=2)


def in_bfloat16(frames: Float[Array, "G b d"]) -> Encoder:
    """Transposes the frames. XLA:CPU uses its bfloat16 instructions only if the right operand lies as [d, columns]."""
    # The barrier keeps the transpose out of the matmul.
    columns = jax.lax.optimization_barrier(frames.astype(jnp.bfloat16).T).reshape(frames.shape[2], -1)
    return lambda x: jnp.unstack(matmul(x, columns, jnp.bfloat16).reshape(len(x), frames.shape[1], -1), axis=1)


def by_row(frames: Float[Array, "G b d"]) -> Float[Array, "b*G d"]:
    """Returns all blocks' first rows, then all their second rows, and so on.

    The codes then never have b as their last axis, which a TPU would pad to 128.
    """
    return frames.swapaxes(0, 1).reshape(-1, frames.shape[2])


def sum_of_squares(
    codes: tuple[Float[Array, "B G"], ...],
    gains: Float[Array, "b G"],
    bias: Float[Array, "G b"] | None,
    is_rectified: bool,
) -> Float[Array, "B G"]:
    """Returns the sum over rows of (gain * (code + bias))^2. If `is_rectified`, negative values count as zero.

    It takes an array for each row, and XLA fuses them into one pass. On CPU, a sum over so short an axis does not fuse.
    """
    total = jnp.zeros(())
    for row, code in enumerate(codes):
        shifted = code if bias is None else code + bias[:, row]
        total += ((jnp.maximum(shifted, 0) if is_rectified else shifted) * gains[row]) ** 2
    return total
