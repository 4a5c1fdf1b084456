"""When reviews of adaptive blocks happen, and how their decisions reach the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import BY_BLOCK, blocks_to_host
from bsf_jax.kernels.choice import Sizes
from bsf_jax.kernels.matmul import matmul
from bsf_jax.model import geometry
from bsf_jax.training.adaptive import evidence
from bsf_jax.training.adaptive.decisions import Changes, decide
from bsf_jax.training.callback import Callback, Observation
from bsf_jax.training.state import StepSums, TrainState
from bsf_jax.training.step import Trainer

_FIRST_SIZE = 2  # a larger block may settle on two factors that do not both fit, and then cannot be split
# The run is divided into about this many intervals, each with a review. A block gains at most one row in each.
_INTERVALS = 32
_FEWEST_INTERVALS = 12
_USES_WANTED = 200  # of an average block, before a review
# These are shares of the run. An earlier review would free blocks that have yet to find their features. The last
# reviews only take rows away, so that nothing untried is exported.
_REVIEWS_START_AT = 0.2
_GROWING_ENDS_AT = 0.7
_REVIEWS_END_AT = 0.85


class AdaptiveBlocks(Callback):
    """Splits, grows, shrinks and frees the blocks of a Grassmannian dictionary."""

    def __init__(self, trainer: Trainer):
        self.trainer = trainer
        sizes = trainer.sizes
        steps_wanted = -(-_USES_WANTED * sizes.num_blocks // (sizes.k * trainer.config.train.batch_size))
        self._interval = max(2, trainer.steps // _INTERVALS, min(steps_wanted, trainer.steps // _FEWEST_INTERVALS))
        self._observed_steps = min(max(steps_wanted, 8), self._interval)
        self._sizes = jax.jit(geometry.sizes, out_shardings=NamedSharding(trainer.mesh, BY_BLOCK))
        self.change = jax.jit(self._change, out_shardings=trainer.state_shardings, donate_argnums=0)

    def initial_state(self, state: TrainState) -> TrainState:
        """Deals each block its first rows, one at a time, as far as the total allows."""
        frames = state.params["frames"]
        dealing_order = jnp.arange(len(frames) * frames.shape[1]).reshape(-1, len(frames)).T
        is_dealt = dealing_order < min(self.trainer.config.model.total_dimensions, _FIRST_SIZE * len(frames))
        params = state.params | {"frames": frames * is_dealt[..., None]}
        return state._replace(params=params, evidence=self._no_evidence(state.step))

    def observe(self, state: TrainState, observation: Observation) -> TrainState:
        terms = self.trainer.dictionary(state.params).exported_terms()
        sums = evidence.observe(self.trainer.operations, state.evidence, terms["frames"], terms["gain"], observation)
        return state._replace(evidence=sums)

    def frame_rates(self, state: TrainState, rate: Float[Array, "*G"]) -> Float[Array, "*G"]:
        """Adam's step has one length for each block, and the few rows of a small block would take all of it."""
        if self.trainer.config.optimizer.ordered_rows:  # each row then has a length of its own
            return rate
        return rate * jnp.sqrt(geometry.sizes(state.params["frames"]) / self.trainer.sizes.block_size)

    def is_in_use(self, state: TrainState) -> Bool[Array, " G"]:
        return state.params["frames"][:, 0].any(-1)

    def observes(self, step: int) -> bool:
        steps_to_review = -step % self._interval
        return steps_to_review < self._observed_steps and self._has_review(step + steps_to_review)

    def is_due(self, step: int, sums: StepSums) -> bool:
        return self._has_review(step)

    def apply(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, dict[str, int]]:
        """Reviews the blocks."""
        on_mesh = state.evidence._replace(candidate_row=None), self._sizes(state.params["frames"])
        sums, sizes = jax.tree.map(lambda array: blocks_to_host(array, self.trainer.mesh), on_mesh)
        may_grow = step / self.trainer.steps <= _GROWING_ENDS_AT
        changes, counts = decide(sums, sizes, self.trainer.config.model.total_dimensions, may_grow)
        if jax.process_count() > 1:  # hosts with different processors might round differently
            changes = multihost_utils.broadcast_one_to_all(changes)
        return self.change(state, changes), counts

    def final_metrics(self, sizes: Int[np.ndarray, " G"], used: Int[np.ndarray, "..."]) -> dict[str, Any]:
        active_latents = self.trainer.sizes.k * float(sizes[used].mean())
        return {"active_latents": round(active_latents, 1), "sizes": np.bincount(sizes).tolist()}

    @staticmethod
    def state_bytes(sizes: Sizes) -> int:
        arrays = jax.eval_shape(lambda: evidence.no_evidence(sizes.frames_shape, jax.random.key(0)))
        return sum(array.size * array.dtype.itemsize for array in arrays)

    @staticmethod
    def working_bytes(frames_bytes: float, batch_bytes: float, restarting_bytes: float) -> float:
        """Nothing restarts. A review holds the old rows beside the new, and observing keeps the errors."""
        return 2.5 * frames_bytes + 2 * batch_bytes

    def _has_review(self, step: int) -> bool:
        return step % self._interval == 0 and _REVIEWS_START_AT <= step / self.trainer.steps <= _REVIEWS_END_AT

    def _no_evidence(self, step: Int[Array, ""]) -> evidence.Evidence:
        return evidence.no_evidence(self.trainer.sizes.frames_shape, jax.random.fold_in(self.trainer.key(step), 2))

    def _change(self, state: TrainState, changes: Changes) -> TrainState:
        """Returns the state with a review's changes made."""

        def with_copies(by_block: Array) -> Array:
            return by_block.at[changes.targets].set(by_block[changes.sources], mode="drop")

        params, moments, idle_steps = jax.tree.map(with_copies, (state.params, state.moments, state.idle_steps))
        candidates = evidence.unit_candidates(params["frames"], state.evidence.candidate_row)
        rows = matmul(jnp.asarray(changes.mixing), jnp.concatenate([params["frames"], candidates], 1))
        # The old rows' momentum would not suit the new rows.
        at_rest = moments["frames"]._replace(momentum=jnp.zeros_like(rows))
        return state._replace(
            params=params | {"frames": geometry.orthonormalize(rows)},
            moments=moments | {"frames": at_rest},
            idle_steps=idle_steps,
            revived_at=jnp.full_like(idle_steps, state.step),  # so that an average forgets the old rows
            evidence=self._no_evidence(state.step),
        )
