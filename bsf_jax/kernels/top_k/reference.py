"""XLA's top-k."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def top_k(energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    # abs clears the sign that a NaN may carry, which would sort it last and hide it from the loss.
    return jax.lax.top_k(jnp.abs(energies), k)[1]
