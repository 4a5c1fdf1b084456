"""Restarts dead blocks where the dictionary does worst."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bsf_jax.model import grassmann
from bsf_jax.training.state import TrainState

_NOISE = 0.05  # keeps rows independent when a token is drawn twice


def revive(
    state: TrainState,
    chosen: Bool[Array, " G"],
    residuals: Float[Array, "B d"],
    key: PRNGKeyArray,
    by_block: jax.NamedSharding,
) -> TrainState:
    """Each chosen block comes to span the residuals of b tokens, drawn in proportion to their squared error."""
    frames, log_gain = state.params["frames"], state.params["log_gain"]
    token_key, noise_key = jax.random.split(key)
    errors = (residuals**2).sum(-1)
    tokens = jax.random.choice(token_key, len(residuals), frames.shape[:2], p=errors)
    directions = residuals * jax.lax.rsqrt(errors[:, None] + 1e-30)
    noise = jax.random.normal(noise_key, frames.shape) * (_NOISE / frames.shape[2] ** 0.5)
    rows = directions[jax.lax.with_sharding_constraint(tokens, by_block)] + jax.lax.with_sharding_constraint(
        noise, by_block
    )

    def restart(old: Array, new: Array | float = 0) -> Array:
        return jnp.where(jnp.expand_dims(chosen, range(1, old.ndim)), new, old)

    return state._replace(
        # The largest gain, so that the block wins some tokens and can learn.
        params={"frames": restart(frames, grassmann.span(rows)), "log_gain": restart(log_gain, log_gain.max())},
        moments=jax.tree.map(restart, state.moments),
        revived_at=restart(state.revived_at, state.step),
    )
