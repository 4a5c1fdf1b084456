"""Energies by XLA's matmul."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "G b d"], Float[Array, "G b"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"], dtype: Any) -> Packed:
    return frames.astype(dtype), gains


def energies(packed: Packed, x: Float[Array, "B d"], **shift: Any) -> Float[Array, "B G"]:
    frames, gains = packed
    codes = project_all(frames, x)
    return sum_of_squares([codes[..., row] for row in range(frames.shape[1])], gains.T, **shift)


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


def project_all(frames: Float[Array, "G b d"], x: Float[Array, "B d"]) -> Float[Array, "B G b"]:
    return matmul(x, frames.reshape(-1, frames.shape[2]).T, frames.dtype).reshape(len(x), *frames.shape[:2])
