"""When reviews of adaptive blocks happen, and how their decisions reach the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.kernels.choice import Sizes
from bsf_jax.kernels.matmul import matmul
from bsf_jax.mesh import BY_BLOCK, blocks_to_host
from bsf_jax.model import geometry
from bsf_jax.training.adaptive import evidence
from bsf_jax.training.adaptive.decisions import Changes, decide
from bsf_jax.training.revival import restart_blocks
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import StepSums, Trainer
from bsf_jax.training.upkeep import Observation, Upkeep

# The run is divided into about this many intervals, each with a review. A block gains at most one row in each.
_INTERVALS = 32
_FEWEST_INTERVALS = 12
_USES_WANTED = 200  # of an average block, before a review
# These are shares of the run. An earlier review would free blocks that have yet to find their features. The last
# reviews only take rows away, so that nothing untried is exported.
_REVIEWS_START_AT = 0.2
_ADDING_ENDS_AT = 0.6
_GROWING_ENDS_AT = 0.7
_REVIEWS_END_AT = 0.85


class AdaptiveBlocks(Upkeep):
    """Merges, splits, grows, shrinks and frees the blocks of a Grassmannian dictionary."""

    def __init__(self, trainer: Trainer):
        super().__init__(trainer)
        sizes = trainer.sizes
        steps_wanted = -(-_USES_WANTED * sizes.num_blocks // (sizes.k * trainer.config.train.batch_size))
        self._interval = max(2, trainer.steps // _INTERVALS, min(steps_wanted, trainer.steps // _FEWEST_INTERVALS))
        self._observed_steps = min(max(steps_wanted, 8), self._interval)
        self._measure_frames = jax.jit(self._sizes_and_neighbours, out_shardings=NamedSharding(trainer.mesh, BY_BLOCK))
        self.apply = jax.jit(self._apply, out_shardings=trainer.state_shardings, donate_argnums=0)

    def initial_state(self, state: TrainState) -> TrainState:
        """Deals the dimensions out among the blocks, one at a time."""
        frames = state.params["frames"]
        dealing_order = jnp.arange(len(frames) * frames.shape[1]).reshape(-1, len(frames)).T
        is_dealt = dealing_order < self.trainer.config.model.total_dimensions
        params = state.params | {"frames": frames * is_dealt[..., None]}
        return state._replace(params=params, evidence=evidence.no_evidence(frames))

    def observe(self, state: TrainState, observation: Observation) -> evidence.Evidence:
        terms = self.trainer.dictionary(state.params).exported_terms()
        return evidence.observe(self.trainer.operations, state.evidence, terms["frames"], terms["gain"], observation)

    def frame_rates(self, state: TrainState, rate: Float[Array, ""]) -> Float[Array, " G"]:
        """Adam's step has one length for each block, and the few rows of a small block would take all of it."""
        return rate * jnp.sqrt(geometry.sizes(state.params["frames"]) / self.trainer.sizes.block_size)

    def is_in_use(self, state: TrainState) -> Bool[Array, " G"]:
        return state.params["frames"][:, 0].any(-1)

    def observes(self, step: int) -> bool:
        steps_to_review = -step % self._interval
        return steps_to_review < self._observed_steps and self._has_review(step + steps_to_review)

    def is_due(self, step: int, sums: StepSums) -> bool:
        return self._has_review(step)

    def tend(self, state: TrainState, batch: Float[Array, "B d"], step: int) -> tuple[TrainState, dict[str, int]]:
        """Reviews the blocks."""
        on_mesh = state.evidence._replace(candidate_row=None), *self._measure_frames(state.params["frames"])
        sums, sizes, others, cosines = jax.tree.map(lambda array: blocks_to_host(array, self.trainer.mesh), on_mesh)
        progress = step / self.trainer.steps
        may_grow = progress <= _GROWING_ENDS_AT
        may_add = progress <= _ADDING_ENDS_AT
        budget = self.trainer.config.model.total_dimensions
        changes, counts = decide(sums, sizes, others, cosines, budget, may_grow, may_add)
        if jax.process_count() > 1:  # hosts with different processors might round differently
            changes = multihost_utils.broadcast_one_to_all(changes)
        return self.apply(state, batch, changes), counts

    def final_metrics(self, sizes: Int[np.ndarray, " G"], used: Int[np.ndarray, "..."]) -> dict[str, Any]:
        active_latents = self.trainer.sizes.k * float(sizes[used].mean())
        return {"active_latents": round(active_latents, 1), "sizes": np.bincount(sizes).tolist()}

    @staticmethod
    def evidence_bytes(sizes: Sizes) -> int:
        arrays = jax.eval_shape(evidence.no_evidence, jax.ShapeDtypeStruct(sizes.frames_shape, jnp.float32))
        return sum(array.size * array.dtype.itemsize for array in arrays)

    @staticmethod
    def tending_bytes(frames_bytes: float, batch_bytes: float) -> float:
        """A review mixes both the frames and their momentum, and observing keeps the residuals."""
        return 2 * frames_bytes + batch_bytes

    def _has_review(self, step: int) -> bool:
        return step % self._interval == 0 and _REVIEWS_START_AT <= step / self.trainer.steps <= _REVIEWS_END_AT

    def _sizes_and_neighbours(self, frames: Float[Array, "G b d"]) -> tuple[Array, ...]:
        return geometry.sizes(frames), *evidence.nearest_others(frames, self.trainer.kernels.dtype)

    def _apply(self, state: TrainState, batch: Float[Array, "B d"], changes: Changes) -> TrainState:
        """Returns the state with a review's changes made."""
        frames = state.params["frames"]
        was_free = geometry.sizes(frames) == 0
        is_born = jnp.asarray(changes.is_born)
        restarted = restart_blocks(self.trainer, state, batch, is_born)

        def mixed(rows: Float[Array, "G b d"]) -> Array:
            own = matmul(jnp.asarray(changes.own), rows)
            borrowed = matmul(jnp.asarray(changes.borrowed), rows[changes.sources])
            return own.at[changes.targets].add(borrowed, mode="drop")

        def inherited(values: Float[Array, " G"]) -> Array:
            """A block that is split off another starts with that one's value."""
            return jnp.where(was_free, values.at[changes.targets].set(values[changes.sources], mode="drop"), values)

        rows = mixed(frames) + changes.candidate * evidence.unit_candidates(frames, state.evidence.candidate_row)
        rows = jnp.where(is_born[:, None, None], restarted.params["frames"], rows)
        is_used = jnp.arange(frames.shape[1]) < changes.sizes[:, None]
        params = {
            "frames": geometry.orthonormalize(rows * is_used[..., None]),
            "log_gain": jnp.where(is_born, restarted.params["log_gain"], inherited(state.params["log_gain"])),
        }
        moments = state.moments["frames"]
        moments = moments._replace(
            momentum=mixed(moments.momentum), second_moment=inherited(moments.second_moment) * ~is_born
        )

        # A candidate row that was taken in, or whose block is new, starts again from noise.
        candidates = state.evidence.candidate_row
        noise = jax.random.normal(jax.random.fold_in(self.trainer.key(state.step), 2), candidates.shape)
        is_spent = changes.candidate.any((1, 2)) | was_free | is_born
        candidates = jnp.where(is_spent[:, None, None], 1e-3 * noise, candidates)
        return restarted._replace(
            params=params,
            moments=restarted.moments | {"frames": moments},
            idle_steps=jnp.where(was_free, 0, state.idle_steps),
            evidence=evidence.no_evidence(frames)._replace(candidate_row=candidates),
        )
