"""Energies by XLA's matmul."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "G b d"], Float[Array, "G b"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"], dtype: Any) -> Packed:
    return frames.astype(dtype), gains


def energies(packed: Packed, x: Float[Array, "B d"]) -> Float[Array, "B G"]:
    frames, gains = packed
    codes = project_all(frames, x)
    # Slices fuse into one pass. On CPU, a sum over so short an axis does not.
    return sum(((codes[..., row] * gains[:, row]) ** 2 for row in range(frames.shape[1])), jnp.zeros(()))


def project_all(frames: Float[Array, "G b d"], x: Float[Array, "B d"]) -> Float[Array, "B G b"]:
    return matmul(x, frames.reshape(-1, frames.shape[2]).T, frames.dtype).reshape(len(x), *frames.shape[:2])
