"""Energies by XLA's matmul."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "b*G d"], Float[Array, "b G"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"], dtype: Any) -> Packed:
    return by_row(frames).astype(dtype), gains.T


def energies(packed: Packed, x: Float[Array, "B d"], **shift: Any) -> Float[Array, "B G"]:
    directions, gains = packed
    codes = matmul(x, directions.T, directions.dtype)
    return sum_of_squares(jnp.split(codes, len(gains), axis=1), gains, **shift)


def by_row(frames: Float[Array, "G b d"]) -> Float[Array, "b*G d"]:
    """All blocks' first rows, then all their second rows, and so on.

    The codes then never have b as their last axis, which a TPU would pad to 128.
    """
    return frames.swapaxes(0, 1).reshape(-1, frames.shape[2])


def sum_of_squares(
    codes: list[Float[Array, "B G"]],
    gains: Float[Array, "b G"],
    bias: Float[Array, "G b"] | None = None,
    is_rectified: bool = False,
) -> Float[Array, "B G"]:
    """Takes a slice for each row, and they fuse into one pass. On CPU, a sum over so short an axis does not."""
    total = jnp.zeros(())
    for row, code in enumerate(codes):
        shifted = code if bias is None else code + bias[:, row]
        total += ((jnp.maximum(shifted, 0) if is_rectified else shifted) * gains[row]) ** 2
    return total
