"""Top-k as a Pallas Mosaic GPU kernel: one warpgroup a row, which stays in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.top_k.common import take_largest, top_k_by_groups


def top_k(energies: Float[Array, "B G"], k: int, interpret: Any = None) -> Int[Array, "B k"]:
    """Returns the places of each row's k largest energies, largest first. Ties go to the lower place."""
    return top_k_by_groups(functools.partial(_top_k_of_rows, interpret=interpret), energies, k)


def _top_k_of_rows(keys: Int[Array, "B lanes"], k: int, interpret: Any) -> Int[Array, "B k"]:
    rows, width = keys.shape

    def body(keys_ref: Any, positions_ref: Any, best_ref: Any) -> None:
        row = jax.lax.axis_index("row")
        positions = positions_ref[...]

        def take(rank: Array, remaining: Array) -> Array:
            remaining, best_ref[row, rank] = take_largest(remaining, positions)
            return remaining

        jax.lax.fori_loop(0, k, take, keys_ref[row])

    best = jax.ShapeDtypeStruct((rows, k), jnp.int32)
    kernel = plgpu.kernel(body, out_type=best, grid=(rows,), grid_names=("row",), interpret=interpret)
    return kernel(keys, jnp.arange(width, dtype=jnp.int32))
