"""Restarts dead blocks where the dictionary does worst."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bsf_jax.mesh import BY_BLOCK
from bsf_jax.model.dictionary import sharded_spans
from bsf_jax.training.state import TrainState

_NOISE = 0.05  # keeps rows independent when a token is drawn twice


def revive(
    state: TrainState,
    chosen: Bool[Array, " G"],
    residuals: Float[Array, "B d"],
    key: PRNGKeyArray,
    mesh: jax.sharding.Mesh,
) -> TrainState:
    """Each chosen block comes to span the residuals of b tokens, drawn in proportion to their squared error."""
    frames = state.params["frames"]
    token_key, noise_key = jax.random.split(key)
    errors = (residuals**2).sum(-1)
    tokens = jax.random.choice(token_key, len(residuals), frames.shape[:2], p=errors)
    directions = residuals * jax.lax.rsqrt(errors[:, None] + 1e-30)
    noise = jax.random.normal(noise_key, frames.shape) * (_NOISE / frames.shape[2] ** 0.5)
    rows = directions[jax.lax.with_sharding_constraint(tokens, jax.NamedSharding(mesh, BY_BLOCK))] + noise

    def restart(old: Array, new: Array | float = 0) -> Array:
        return jnp.where(jnp.expand_dims(chosen, range(1, old.ndim)), new, old)

    spans = sharded_spans(rows, mesh)
    params, moments = dict(state.params), dict(state.moments)
    for name in params.keys() - {"offset"}:
        params[name] = restart(params[name], _eager(name, params[name], spans))
        moments[name] = jax.tree.map(restart, moments[name])
    return state._replace(params=params, moments=moments, revived_at=restart(state.revived_at, state.step))


def _eager(name: str, old: Array, spans: Float[Array, "G b d"]) -> Array | float:
    """A parameter's value at which the block wins some tokens, and so can learn."""
    match name:
        case "frames":
            return spans
        case "encoder":
            return spans * jnp.sqrt((old**2).sum(-1).mean())
        case "log_gain":
            return old.max()
        case "log_threshold":
            return old.mean()
    return 0
