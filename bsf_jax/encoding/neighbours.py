"""Finds each block's nearest neighbours on an accelerator, where NumPy would take minutes for a large dictionary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.analysis import Dictionary, geometry
from bsf_jax.kernels.energy.reference import by_row
from bsf_jax.kernels.matmul import matmul

_COSINES_AT_ONCE = 2**28


def has_accelerator() -> bool:
    """Returns whether JAX runs on a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def nearest_blocks(
    dictionary: Dictionary, count: int = 10, among: Int[np.ndarray, " n"] | None = None
) -> geometry.Neighbours:
    """Returns what `analysis.nearest_blocks` does. With no accelerator it searches in NumPy, which is then faster."""
    return geometry.nearest_blocks(dictionary, count, among, search_on_device if has_accelerator() else None)


def search_on_device(
    subspaces: Float[np.ndarray, "G b d"],
    sizes: Float[np.ndarray, " G"],
    ids: Int[np.ndarray, " n"],
    count: int,
    is_signed: bool,
) -> Int[np.ndarray, "n count"]:
    """Shortlists each block's neighbours in float32, as places in `ids`."""
    return np.asarray(_search(subspaces[ids], sizes[ids], count, is_signed))


@functools.partial(jax.jit, static_argnames=("count", "is_signed"))
def _search(subspaces: Float[Array, "n b d"], sizes: Float[Array, " n"], count: int, is_signed: bool) -> Array:
    num_blocks, size, _ = subspaces.shape
    directions = by_row(subspaces)

    def nearest_to(block: Int[Array, ""]) -> Int[Array, " count"]:
        cosines = matmul(subspaces[block], directions.T)
        squares = cosines * (jnp.abs(cosines) if is_signed else cosines)
        overlaps = squares.reshape(-1, num_blocks).sum(0) / jnp.maximum(sizes[block], sizes)
        is_itself = jnp.arange(num_blocks) == block
        _, nearest = jax.lax.top_k(jnp.where(is_itself, -jnp.inf, overlaps), count)
        return nearest

    blocks_at_once = min(num_blocks, max(1, _COSINES_AT_ONCE // (size * len(directions))))
    return jax.lax.map(nearest_to, jnp.arange(num_blocks), batch_size=blocks_at_once)
