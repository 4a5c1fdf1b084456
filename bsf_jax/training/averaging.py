"""Ends a run on the average of its frames. Long steps leave noise in the last frames, which differs with the seed."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from bsf_jax.model import geometry
from bsf_jax.training.state import TrainState

if TYPE_CHECKING:
    from bsf_jax.training.step import Trainer

_SAMPLES = 128  # in a run: frames change little from one step to the next
_RECENCY = 3  # the frames of step s count by s^(_RECENCY - 1)


class Averaging:
    """Keeps the state's `average_frames`, and puts them in place of the frames after the last step."""

    def __init__(self, trainer: "Trainer"):
        self._mesh = trainer.mesh
        self._steps = trainer.steps
        self._interval = max(1, trainer.steps // _SAMPLES)
        self.add = jax.jit(self._add, out_shardings=trainer.state_shardings, donate_argnums=0)
        self.adopt = jax.jit(self._adopt, out_shardings=trainer.state_shardings, donate_argnums=0)

    def after_step(self, state: TrainState, step: int) -> TrainState:
        """Returns the state to go on from. Steps are counted from 1."""
        if (self._steps - step) % self._interval == 0:
            state = self.add(state)
        return self.adopt(state) if step == self._steps else state

    def _add(self, state: TrainState) -> TrainState:
        """Moves the average towards the frames. That of a block which has restarted forgets what came before."""
        samples = (state.step - state.revived_at) / self._interval
        share = jnp.minimum(1, _RECENCY / samples)[:, None, None]
        return state._replace(average_frames=(1 - share) * state.average_frames + share * state.params["frames"])

    def _adopt(self, state: TrainState) -> TrainState:
        frames = geometry.span_on_mesh(state.average_frames, self._mesh)
        return state._replace(params=state.params | {"frames": frames})
