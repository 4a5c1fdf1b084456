"""Restarts anchored blocks that have found the same feature as another.

Left alone, two such blocks drift apart and go on firing together. Each then holds an arbitrary part of the feature's
manifold. Once one is gone, the other takes the whole.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from bsf_jax.kernels.tiling import round_up
from bsf_jax.model.selection import Ranking
from bsf_jax.training.revival import Revival
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import StepSums, Trainer

_DUPLICATE_COSINE = 0.7
_NEIGHBOURS = 4  # that are looked at, the block itself among them
_CHECKS = 32  # in a whole run
_FEWEST_STEPS_BETWEEN_CHECKS = 32
_ENDS_AT = 0.6  # of the run


class RevivalOfDuplicates(Revival):
    """Restarts dead blocks, and the younger of two blocks whose anchors point the same way."""

    def __init__(self, trainer: Trainer):
        super().__init__(trainer)
        self._interval = max(_FEWEST_STEPS_BETWEEN_CHECKS, trainer.steps // _CHECKS)
        self._last_step = int(_ENDS_AT * trainer.steps)

    def is_due(self, step: int, sums: StepSums) -> bool:
        return (step % self._interval == 0 and step <= self._last_step) or super().is_due(step, sums)

    def needs_restart(self, state: TrainState) -> Bool[Array, " G"]:
        has_settled = state.step - state.revived_at >= 2 * self._interval
        may_restart = has_settled & (state.step <= self._last_step)
        # The search compares every pair of anchors, which costs as much as G / B steps.
        is_duplicate = jax.lax.cond(may_restart.any(), self.is_duplicate, lambda _: jnp.zeros_like(may_restart), state)
        return super().needs_restart(state) | (is_duplicate & may_restart)

    def is_duplicate(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks have nearly the anchor of an older one. Of two of one age, the lower id is older."""
        frames = state.params["frames"]
        num_blocks = len(frames)
        by_cosine = Ranking(frames, weights=jnp.ones((num_blocks, 1)), is_rectified=True)

        def among(blocks: Int[Array, " B"]) -> Bool[Array, " B"]:
            count = min(_NEIGHBOURS, num_blocks)
            others, squared_cosines = self.trainer.operations.best_blocks(frames[blocks, 0], by_cosine, count)
            head_starts = state.revived_at[blocks, None] - state.revived_at[others]
            is_older = (head_starts > 0) | ((head_starts == 0) & (others < blocks[:, None]))
            return (is_older & (squared_cosines > _DUPLICATE_COSINE**2)).any(1)

        # The anchors pass through the encoder's kernels as batches of tokens, so this takes no more memory than a step.
        batch_size = self.trainer.config.train.batch_size
        batches = jnp.arange(round_up(num_blocks, batch_size)).reshape(-1, batch_size) % num_blocks
        return jax.lax.map(among, batches).ravel()[:num_blocks]
