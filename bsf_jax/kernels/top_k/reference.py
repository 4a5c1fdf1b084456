"""XLA's top-k."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.top_k.common import top_k_by_groups


def top_k(energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    """Returns the places of each row's k largest energies, largest first. Ties go to the lower place."""
    # abs clears the sign that a NaN may carry, which would sort it last and hide it from the loss.
    best = jax.lax.top_k(jnp.abs(energies), k)[1]
    # If XLA merges a later slice into the top-k, it no longer knows it for one, and sorts whole rows.
    return jax.lax.optimization_barrier(best)


def top_k_on_gpu(energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    """Sorts two short rows. On a GPU, XLA's own top-k is slower, and does not rank NaN first."""
    return top_k_by_groups(lambda keys, k: jnp.argsort(keys, descending=True, stable=True)[:, :k], energies, k)
