"""Energies for CPUs with bfloat16 instructions. XLA uses those only when the right operand lies as [d, columns]."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bsf_jax.kernels.energy.reference import sum_of_squares
from bsf_jax.kernels.matmul import matmul

Packed = tuple[Float[Array, "d b G"], Float[Array, "b G"]]


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"]) -> Packed:
    # The barrier keeps the transpose out of the matmul. With the gains folded in, it would take six times as long.
    return jax.lax.optimization_barrier((frames.astype(jnp.bfloat16).T, gains.T))


def energies(packed: Packed, x: Float[Array, "B d"], **shift: Any) -> Float[Array, "B G"]:
    columns, gains = packed
    codes = matmul(x, columns.reshape(len(columns), -1), columns.dtype).reshape(len(x), *gains.shape)
    return sum_of_squares([codes[:, row] for row in range(len(gains))], gains, **shift)
