"""Restarts dead blocks where the dictionary does worst."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float

from bsf_jax.devices.mesh import BY_BLOCK
from bsf_jax.model import geometry
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import StepSums, Trainer
from bsf_jax.training.upkeep import Upkeep

_ENDS_AT = 0.8  # of the run: a later restart would have no time to settle
_NOISE = 0.05  # keeps rows independent when a token is drawn twice


class Revival(Upkeep):
    """Looks for dead blocks twice in each `train.dead_after_tokens`, and restarts them."""

    def __init__(self, trainer: Trainer):
        super().__init__(trainer)
        self.revive = jax.jit(self._revive, out_shardings=trainer.state_shardings, donate_argnums=0)

    def is_due(self, step: int, sums: StepSums) -> bool:
        interval = -(-self.trainer.dead_after_steps // 2)
        return step % interval == 0 and step <= _ENDS_AT * self.trainer.steps and float(sums.dead_share) > 0

    def tend(self, state: TrainState, batch: Float[Array, "B d"], step: int) -> tuple[TrainState, dict[str, int]]:
        return self.revive(state, batch), {}

    def needs_restart(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks to restart now."""
        had_its_chance = state.step - state.revived_at >= self.trainer.dead_after_steps
        return self.trainer.is_dead(state) & had_its_chance

    def _revive(self, state: TrainState, batch: Float[Array, "B d"]) -> TrainState:
        return restart_blocks(self.trainer, state, batch, self.needs_restart(state))


def restart_blocks(
    trainer: Trainer, state: TrainState, batch: Float[Array, "B d"], chosen: Bool[Array, " G"]
) -> TrainState:
    """Makes each chosen block span the residuals of b tokens, drawn in proportion to their squared error."""
    dictionary = trainer.dictionary(state.params)
    x, kept = trainer.normalize(state.normalization, batch)
    reconstruction, _ = dictionary(x, kept)
    values = dictionary.restarted_values(_frames_along((x - reconstruction) * kept[:, None], trainer, state))

    def where_chosen(old: Array, new: Array | float = 0) -> Array:
        return jnp.where(jnp.expand_dims(chosen, range(1, old.ndim)), new, old)

    params = {name: where_chosen(state.params[name], value) for name, value in values.items()}
    moments = {name: jax.tree.map(where_chosen, state.moments[name]) for name in values if name in state.moments}
    return state._replace(
        params=state.params | params,
        moments=state.moments | moments,
        revived_at=where_chosen(state.revived_at, state.step),
    )


def _frames_along(residuals: Float[Array, "B d"], trainer: Trainer, state: TrainState) -> Float[Array, "G b d"]:
    num_blocks, size, width = trainer.sizes.frames_shape
    token_key, noise_key = jax.random.split(trainer.key(state.step))
    errors = (residuals**2).sum(-1)
    tokens = jax.random.choice(token_key, len(residuals), (num_blocks, size), p=errors)
    tokens = jax.lax.with_sharding_constraint(tokens, NamedSharding(trainer.mesh, BY_BLOCK))
    directions = residuals * jax.lax.rsqrt(errors[:, None] + 1e-30)
    noise = jax.random.normal(noise_key, (num_blocks, size, width)) * (_NOISE / width**0.5)
    return geometry.span_on_mesh(directions[tokens] + noise, trainer.mesh)
