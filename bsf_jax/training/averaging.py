"""Ends a run on the average of its frames. Long steps leave noise in the last frames, which differs with the seed."""

import math

import jax
import jax.numpy as jnp

from bsf_jax.data.batch import Batch
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model import geometry
from bsf_jax.training.callback import Callback
from bsf_jax.training.state import StepSums, TrainState
from bsf_jax.training.step import Trainer


class Averaging(Callback):
    """Keeps the state's `average_frames`, and puts them in place of the frames after the last step."""

    replaces_blocks = False

    def __init__(self, trainer: Trainer):
        self._trainer = trainer
        self._interval = max(1, trainer.steps // trainer.config.averaging.samples)
        self.add = jax.jit(self._add, out_shardings=trainer.state_shardings, donate_argnums=0)
        self.adopt = jax.jit(self._adopt, out_shardings=trainer.state_shardings, donate_argnums=0)

    def initial_state(self, state: TrainState) -> TrainState:
        return state._replace(average_frames=jnp.zeros_like(state.params["frames"]))

    def is_due(self, step: int, sums: StepSums) -> bool:
        return (self._trainer.steps - step) % self._interval == 0

    def apply(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, dict[str, int]]:
        state = self.add(state)
        return (self.adopt(state) if step == self._trainer.steps else state), {}

    @staticmethod
    def state_bytes(sizes: Sizes) -> int:
        return 4 * math.prod(sizes.frames_shape)

    def _add(self, state: TrainState) -> TrainState:
        """Moves the average towards the frames. That of a block which has restarted forgets what came before."""
        samples = (state.step - state.revived_at) / self._interval
        share = jnp.minimum(1, (self._trainer.config.averaging.step_power + 1) / samples)[:, None, None]
        return state._replace(average_frames=(1 - share) * state.average_frames + share * state.params["frames"])

    def _adopt(self, state: TrainState) -> TrainState:
        frames = geometry.span_on_mesh(state.average_frames, self._trainer.mesh)
        return state._replace(params=state.params | {"frames": frames})
