"""Top-k as a Pallas TPU kernel: a tile of rows at a time, in VMEM."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.tiling import LANES, pad_to_multiple, round_up
from bsf_jax.kernels.top_k.common import take_largest, top_k_by_groups

_SUBLANES = 8
# 256 KiB of keys. Two input buffers, the positions and the loop's copies fit many times in the 16 MiB of scoped VMEM.
_KEYS_PER_TILE = 2**16


def top_k(energies: Float[Array, "B G"], k: int, interpret: Any = False) -> Int[Array, "B k"]:
    """Returns the places of each row's k largest energies, largest first. Ties go to the lower place."""
    return top_k_by_groups(functools.partial(_top_k_of_rows, interpret=interpret), energies, k)


def _top_k_of_rows(keys: Int[Array, "B lanes"], k: int, interpret: Any) -> Int[Array, "B k"]:
    rows, width = keys.shape
    tile = round_up(min(rows, max(1, _KEYS_PER_TILE // width)), _SUBLANES)
    slots = round_up(k, LANES)

    def body(keys_ref: Any, best_ref: Any) -> None:
        positions = jax.lax.broadcasted_iota(jnp.int32, (tile, width), 1)
        ranks = jax.lax.broadcasted_iota(jnp.int32, (tile, slots), 1)

        def take(rank: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            remaining, position = take_largest(carry[0], positions)
            return remaining, jnp.where(ranks == rank, position, carry[1])

        best_ref[...] = jax.lax.fori_loop(0, k, take, (keys_ref[...], jnp.zeros((tile, slots), jnp.int32)))[1]

    padded = pad_to_multiple(keys, 0, tile)
    return pl.pallas_call(
        body,
        out_shape=jax.ShapeDtypeStruct((len(padded), slots), jnp.int32),
        grid=(len(padded) // tile,),
        in_specs=[pl.BlockSpec((tile, width), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((tile, slots), lambda i: (i, 0)),
        interpret=interpret,
    )(padded)[:rows, :k]
