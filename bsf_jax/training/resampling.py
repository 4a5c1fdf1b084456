"""Restarts dead blocks, and duplicates of older blocks, where the dictionary does worst.

Left alone, two blocks on one feature drift apart and go on firing together. Each then holds an arbitrary part of the
feature's manifold. Once one is gone, the other takes the whole.
"""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import BY_BLOCK
from bsf_jax.kernels.tiling import round_up
from bsf_jax.model import geometry
from bsf_jax.model.selection import Ranking
from bsf_jax.training.callback import Callback
from bsf_jax.training.state import StepSums, TrainState
from bsf_jax.training.step import Trainer

_NEIGHBOURS = 4  # that are looked at for a duplicate, the block itself among them


class Resampling(Callback):
    """Looks for dead blocks twice in each `train.dead_after_tokens`, and for duplicates as the config says."""

    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._settings = settings = trainer.config.resample
        self._dead_interval = -(-trainer.dead_after_steps // 2)
        self._last_dead_step = int(settings.dead_until * trainer.steps)
        self._duplicate_interval = max(settings.min_check_steps, trainer.steps // settings.duplicate_checks)
        self._last_duplicate_step = int(settings.duplicates_until * trainer.steps)
        self.resample = jax.jit(self._resample, out_shardings=trainer.state_shardings, donate_argnums=0)

    def is_due(self, step: int, sums: StepSums) -> bool:
        if step % self._duplicate_interval == 0 and step <= self._last_duplicate_step:
            return True
        return step % self._dead_interval == 0 and step <= self._last_dead_step and float(sums.dead_share) > 0

    def apply(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, dict[str, int]]:
        return self.resample(state, batch), {}

    @staticmethod
    def working_bytes(frames_bytes: float, batch_bytes: float, restarting_bytes: float) -> float:
        return restarting_bytes

    def is_duplicate(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks have a first row that an older block scores highly. Of one age, the lower id is older.

        For anchored blocks and for an SAE's latents, that score is the cosine between the two first rows.
        """
        trainer = self._trainer
        frames = state.params["frames"]
        num_blocks = len(frames)
        by_cosine = Ranking(trainer.sizes.kind.rule, frames, gain=jnp.ones(num_blocks))

        def among(blocks: Int[Array, " B"]) -> Bool[Array, " B"]:
            count = min(_NEIGHBOURS, num_blocks)
            others, squared_cosines = trainer.operations.best_blocks(frames[blocks, 0], by_cosine, count)
            head_starts = state.revived_at[blocks, None] - state.revived_at[others]
            is_older = (head_starts > 0) | ((head_starts == 0) & (others < blocks[:, None]))
            return (is_older & (squared_cosines > self._settings.duplicate_cosine**2)).any(1)

        # The rows pass through the encoder's kernels as batches of tokens, so this takes no more memory than a step.
        batch_size = trainer.config.train.batch_size
        batches = jnp.arange(round_up(num_blocks, batch_size)).reshape(-1, batch_size) % num_blocks
        return jax.lax.map(among, batches).ravel()[:num_blocks]

    def _needs_restart(self, state: TrainState) -> Bool[Array, " G"]:
        age = state.step - state.revived_at
        may_die = (age >= self._trainer.dead_after_steps) & (state.step <= self._last_dead_step)
        is_dead = self._trainer.is_dead(state) & may_die
        if not self._last_duplicate_step:
            return is_dead
        has_settled = (age >= 2 * self._duplicate_interval) & (state.step <= self._last_duplicate_step)
        # The search compares every pair of blocks, which costs as much as G / B steps.
        is_duplicate = jax.lax.cond(has_settled.any(), self.is_duplicate, lambda _: jnp.zeros_like(is_dead), state)
        return is_dead | (is_duplicate & has_settled)

    def _resample(self, state: TrainState, batch: Batch) -> TrainState:
        chosen = self._needs_restart(state)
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
