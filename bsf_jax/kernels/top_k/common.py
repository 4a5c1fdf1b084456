"""What the TPU and GPU kernels share. Neither back end has a sort, so they take the maximum k times."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.tiling import LANES, pad_to_multiple

_PADDING = -1  # below the key of any energy
_TAKEN = -2
_WIDEST_DIRECT_ROW = 1024

RowKernel = Callable[[Int[Array, "B lanes"], int], Int[Array, "B k"]]


def take_largest(keys: Int[Array, "*rows G"], positions: Int[Array, "*rows G"]) -> tuple[Array, Array]:
    """Returns the keys without each row's first maximum, and where it was."""
    keepdims = keys.ndim > 1
    is_largest = keys == jnp.max(keys, axis=-1, keepdims=keepdims)
    position = jnp.min(jnp.where(is_largest, positions, keys.shape[-1]), axis=-1, keepdims=keepdims)
    return jnp.where(positions == position, _TAKEN, keys), position


def top_k_by_groups(kernel: RowKernel, energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    """Returns the places of each row's k largest energies, from a `kernel` that does so for short rows of integers."""
    # The bits of floats that are not negative order as the floats do, with NaN on top.
    return _narrow(kernel, jax.lax.bitcast_convert_type(jnp.abs(energies), jnp.int32), k)


def _narrow(kernel: RowKernel, keys: Int[Array, "B G"], k: int) -> Int[Array, "B k"]:
    """The k largest keys lie in the k groups with the largest maxima, so the kernel sees two short rows."""
    rows, width = keys.shape
    group = 2 ** round(math.log2(width / k) / 2)
    if width <= _WIDEST_DIRECT_ROW or group == 1:
        return kernel(pad_to_multiple(keys, 1, LANES, _PADDING), k)
    groups = pad_to_multiple(keys, 1, group, _PADDING).reshape(rows, -1, group)
    best_groups = jnp.sort(_narrow(kernel, groups.max(-1), k))  # in order, so that ties still go to the lower id
    members = jnp.take_along_axis(groups, best_groups[:, :, None], axis=1).reshape(rows, k * group)
    best = _narrow(kernel, members, k)
    return jnp.take_along_axis(best_groups, best // group, axis=1) * group + best % group
