"""Restarts dead blocks where the dictionary does worst."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import BY_BLOCK
from bsf_jax.model import geometry
from bsf_jax.training.callback import Callback
from bsf_jax.training.state import StepSums, TrainState
from bsf_jax.training.step import Trainer


class Resampling(Callback):
    """Looks for dead blocks twice in each `train.dead_after_tokens`."""

    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._settings = trainer.config.resample
        self._dead_interval = -(-trainer.dead_after_steps // 2)
        self._last_dead_step = int(self._settings.dead_until * trainer.steps)
        self.resample = jax.jit(self._resample, out_shardings=trainer.state_shardings, donate_argnums=0)

    def is_due(self, step: int, sums: StepSums) -> bool:
        return step % self._dead_interval == 0 and step <= self._last_dead_step and float(sums.dead_share) > 0

    def apply(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, dict[str, int]]:
        state = self.resample(state, batch)
        return state, {"restarts": int((state.revived_at == step).sum())}

    @staticmethod
    def working_bytes(frames_bytes: float, batch_bytes: float, restarting_bytes: float) -> float:
        return restarting_bytes

    def _resample(self, state: TrainState, batch: Batch) -> TrainState:
        has_had_time = state.step - state.revived_at >= self._trainer.dead_after_steps
        chosen = self._trainer.is_dead(state) & has_had_time
        dictionary = self._trainer.dictionary(state.params)
        x, target, mask = self._trainer.normalize(state, batch)
        prediction, _ = dictionary(x, mask)
        values = dictionary.restarted_values(self._frames_along((target - prediction) * mask[:, None], state.step))

        def where_chosen(old: Array, new: Array | float = 0) -> Array:
            return jnp.where(jnp.expand_dims(chosen, range(1, old.ndim)), new, old)

        params = {name: where_chosen(state.params[name], value) for name, value in values.items()}
        moments = {name: jax.tree.map(where_chosen, state.moments[name]) for name in values if name in state.moments}
        return state._replace(
            params=state.params | params,
            moments=state.moments | moments,
            revived_at=where_chosen(state.revived_at, state.step),
        )

    def _frames_along(self, errors: Float[Array, "B d"], step: Int[Array, ""]) -> Float[Array, "G b d"]:
        """Returns for each block a frame that spans the errors of b tokens, drawn in proportion to their squares."""
        trainer = self._trainer
        num_blocks, size, width = trainer.sizes.frames_shape
        token_key, noise_key = jax.random.split(trainer.key(step))
        squares = (errors**2).sum(-1)
        tokens = jax.random.choice(token_key, len(errors), (num_blocks, size), p=squares)
        tokens = jax.lax.with_sharding_constraint(tokens, NamedSharding(trainer.mesh, BY_BLOCK))
        directions = errors * jax.lax.rsqrt(squares[:, None] + 1e-30)
        noise = jax.random.normal(noise_key, (num_blocks, size, width)) * (self._settings.jitter / width**0.5)
        return geometry.span_on_mesh(directions[tokens] + noise, trainer.mesh)
