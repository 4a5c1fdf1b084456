"""XLA's top-k."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def top_k(energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    # abs clears the sign that a NaN may carry, which would sort it last and hide it from the loss.
    best = jax.lax.top_k(jnp.abs(energies), k)[1]
    # If XLA merges a later slice into the top-k, it no longer knows it for one, and sorts whole rows.
    return jax.lax.optimization_barrier(best)
