"""Fitting arrays of any size to the hardware's tiles."""

import jax.numpy as jnp
from jaxtyping import Array

LANES = 128  # of a TPU vector register, and the threads of a GPU warpgroup


def round_up(size: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def pad_to_multiple(array: Array, axis: int, multiple: int, value: float = 0) -> Array:
    """Pads the end of an axis, so that its length divides by `multiple`."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding, constant_values=value)


def largest_tile(size: int, at_most: int, multiple: int = 1) -> int:
    """Returns the largest divisor of `size` that is a multiple of `multiple` and, if possible, at most `at_most`."""
    return max(tile for tile in range(multiple, max(at_most, multiple) + 1, multiple) if size % tile == 0)
