"""Energies as XLA:CPU computes them fastest: in bfloat16 where the CPU has instructions for it, or in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.energy.reference import sum_of_squares
from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "d b G"], Float[Array, "b G"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"]) -> Packed:
    """Transposes the frames. XLA uses the bfloat16 instructions only when the right operand lies as [d, columns]."""
    # The barrier keeps the transpose out of the matmul. With the gains folded in, it would take six times as long.
    return jax.lax.optimization_barrier((frames.astype(jnp.bfloat16).T, gains.T))


def energies(packed: Packed, x: Float[Array, "B d"], **options: Any) -> Float[Array, "B G"]:
    """Returns each block's energy for each token, from a matmul in bfloat16."""
    columns, gains = packed
    codes = matmul(x, columns.reshape(len(columns), -1), columns.dtype).reshape(len(x), *gains.shape)
    return sum_of_squares([codes[:, row] for row in range(len(gains))], gains, **options)


def unpacked_energies(
    frames: Float[Array, "G b d"], gains: Float[Array, "G b"], x: Float[Array, "B d"], **options: Any
) -> Float[Array, "B G"]:
    """Returns the energies from the frames as they lie. The reference would first copy them into another order."""
    codes = matmul(x, frames.reshape(-1, frames.shape[2]).T, frames.dtype).reshape(len(x), *gains.shape)
    return sum_of_squares([codes[..., row] for row in range(gains.shape[1])], gains.T, **options)
