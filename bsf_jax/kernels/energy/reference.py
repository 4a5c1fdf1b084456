"""Energies by XLA's matmul."""

from typing import Any

from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "G b d"], Float[Array, " G"]]


def pack(frames: Float[Array, "G b d"], gain: Float[Array, " G"], dtype: Any) -> Packed:
    return frames.astype(dtype), gain


def energies(packed: Packed, x: Float[Array, "B d"]) -> Float[Array, "B G"]:
    frames, gain = packed
    squares = project_all(frames, x) ** 2
    # Slices fuse into one pass. On CPU, a sum over so short an axis does not.
    return gain**2 * sum(squares[..., row] for row in range(frames.shape[1]))


def project_all(frames: Float[Array, "G b d"], x: Float[Array, "B d"]) -> Float[Array, "B G b"]:
    return matmul(x, frames.reshape(-1, frames.shape[2]).T, frames.dtype).reshape(len(x), *frames.shape[:2])
