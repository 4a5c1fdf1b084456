"""Energies by XLA's matmul."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "b*G d"], Float[Array, "b G"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"], dtype: Any) -> Packed:
    """Returns the rows and their gains, in the order of `by_row`."""
    return by_row(frames).astype(dtype), gains.T


def energies(packed: Packed, x: Float[Array, "B d"], **options: Any) -> Float[Array, "B G"]:
    """Returns each block's energy for each token. `options` are those of `sum_of_squares`."""
    directions, gains = packed
    codes = matmul(x, directions.T, directions.dtype)
    return sum_of_squares(jnp.split(codes, len(gains), axis=1), gains, **options)


def by_row(frames: Float[Array, "G b d"]) -> Float[Array, "b*G d"]:
    """Returns all blocks' first rows, then all their second rows, and so on.

    The codes then never have b as their last axis, which a TPU would pad to 128.
    """
    return frames.swapaxes(0, 1).reshape(-1, frames.shape[2])


def sum_of_squares(
    codes: list[Float[Array, "B G"]],
    gains: Float[Array, "b G"],
    bias: Float[Array, "G b"] | None = None,
    is_rectified: bool = False,
) -> Float[Array, "B G"]:
    """Returns the sum over rows of (gain * (code + bias))^2. If `is_rectified`, negative values count as zero.

    It takes an array for each row, and XLA fuses them into one pass. On CPU, a sum over so short an axis does not fuse.
    """
    total = jnp.zeros(())
    for row, code in enumerate(codes):
        shifted = code if bias is None else code + bias[:, row]
        total += ((jnp.maximum(shifted, 0) if is_rectified else shifted) * gains[row]) ** 2
    return total
