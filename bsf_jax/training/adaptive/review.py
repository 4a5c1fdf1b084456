"""When reviews happen, and how their decisions reach the mesh."""

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from bsf_jax.kernels.matmul import matmul
from bsf_jax.mesh import BY_BLOCK, blocks_to_host
from bsf_jax.model import grassmann
from bsf_jax.training.adaptive.decisions import Plan, decide
from bsf_jax.training.adaptive.evidence import Evidence, nearest_others, unit_scouts
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer

_INTERVALS, _FEWEST_INTERVALS = 32, 12  # between reviews. A block gains at most one row in each.
# As shares of the run. An earlier review would free blocks that have yet to find their features. The last ones only
# take away, so that nothing untried is exported.
_REVIEWS_START_AT, _ADDING_ENDS_AT, _GROWING_ENDS_AT, _REVIEWS_END_AT = 0.2, 0.6, 0.7, 0.85
_USES_WANTED = 200  # of an average block, before a review


class Reviewer:
    def __init__(self, trainer: Trainer):
        self._trainer, sizes = trainer, trainer.sizes
        enough = -(-_USES_WANTED * sizes.num_blocks // (sizes.k * trainer.config.train.batch_size))
        self._interval = max(2, trainer.steps // _INTERVALS, min(enough, trainer.steps // _FEWEST_INTERVALS))
        self._watched = min(max(enough, 8), self._interval)
        self._by_block = NamedSharding(trainer.mesh, BY_BLOCK)
        self._survey = jax.jit(self._surveyed, out_shardings=self._by_block)
        self.apply = jax.jit(self._applied, out_shardings=trainer.state_shardings, donate_argnums=0)

    def watches(self, step: int) -> bool:
        """Whether this step, counted from 1, gathers evidence."""
        ahead = -step % self._interval
        return ahead < self._watched and self.is_due(step + ahead)

    def is_due(self, step: int) -> bool:
        return step % self._interval == 0 and _REVIEWS_START_AT <= step / self._trainer.steps <= _REVIEWS_END_AT

    def review(self, state: TrainState, batch: Float[Array, "B d"], step: int) -> tuple[TrainState, dict[str, int]]:
        """Every host calls it."""
        trainer, progress = self._trainer, step / self._trainer.steps
        assert state.evidence
        found = state.evidence._replace(scout=None), *self._survey(state.params["frames"])
        evidence, sizes, others, cosines = jax.tree.map(lambda array: blocks_to_host(array, trainer.mesh), found)
        budget = trainer.config.model.total_dimensions
        plan, counts = decide(
            evidence, sizes, others, cosines, budget, progress <= _GROWING_ENDS_AT, progress <= _ADDING_ENDS_AT
        )
        if jax.process_count() > 1:  # hosts with different processors might round differently
            plan = multihost_utils.broadcast_one_to_all(plan)
        return self.apply(state, batch, plan), counts

    def _surveyed(self, frames: Float[Array, "G b d"]) -> tuple[Array, ...]:
        return grassmann.sizes(frames), *nearest_others(frames, self._trainer.kernels.dtype)

    def _applied(self, state: TrainState, batch: Float[Array, "B d"], plan: Plan) -> TrainState:
        assert state.evidence
        frames, moments = state.params["frames"], state.moments["frames"]

        def mixed(rows: Array) -> Array:
            borrowed = matmul(plan.borrowed, rows[plan.sources])  # type: ignore[arg-type]
            return matmul(plan.own, rows).at[plan.targets].add(borrowed, mode="drop")  # type: ignore[arg-type]

        def inherited(values: Array) -> Array:
            is_new = grassmann.sizes(frames) == 0
            return jnp.where(is_new, values.at[plan.targets].set(values[plan.sources], mode="drop"), values)

        born = self._trainer.restarted(state, batch, jnp.asarray(plan.is_born))
        is_born, is_used = plan.is_born[:, None, None], (jnp.arange(frames.shape[1]) < plan.sizes[:, None])[..., None]
        rows = mixed(frames) + plan.scout * unit_scouts(frames, state.evidence.scout)
        rows = grassmann.orthonormalize(jnp.where(is_born, born.params["frames"], rows) * is_used)
        log_gain = jnp.where(plan.is_born, born.params["log_gain"], inherited(state.params["log_gain"]))
        moments = moments._replace(momentum=mixed(moments.momentum), power=inherited(moments.power) * ~plan.is_born)
        # A scout that was taken in, or whose block is new, starts again from noise.
        noise = jax.random.normal(jax.random.fold_in(self._trainer.key(state.step), 2), state.evidence.scout.shape)
        is_spent = plan.scout.any(1, keepdims=True) | (grassmann.sizes(frames) == 0)[:, None, None] | is_born
        evidence: Evidence = state.evidence.cleared()._replace(
            scout=jnp.where(is_spent, 1e-3 * noise, state.evidence.scout)
        )
        return born._replace(
            params={"frames": rows, "log_gain": log_gain},
            moments=born.moments | {"frames": moments},
            idle_steps=jnp.where(grassmann.sizes(frames) == 0, 0, state.idle_steps),
            evidence=evidence,
        )
