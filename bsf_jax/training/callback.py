"""The points at which a method that changes blocks attaches to training. `callbacks_for` in `build.py` lists them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.data.batch import Batch
from bsf_jax.kernels.choice import Sizes
from bsf_jax.training.state import StepSums, TrainState


class Observation(NamedTuple):
    """What a step saw, before it changed the dictionary."""

    x: Float[Array, "B d"]
    blocks: Int[Array, "B k"]  # those that were added up; -1 in an empty slot
    errors: Float[Array, "B d"]


class Callback:
    """Does nothing at any of the points. A subclass takes the `Trainer`, and overrides the points that it needs.

    A run may have several callbacks, which are called in order. Steps are counted from 1.
    """

    # Inside the compiled functions.

    def initial_state(self, state: TrainState) -> TrainState:
        """Returns the state from which a new run starts."""
        return state

    def observe(self, state: TrainState, observation: Observation) -> TrainState:
        """Returns the state with an observation added to its evidence. It runs in the steps for which `observes`."""
        return state

    def frame_rates(self, state: TrainState, rate: Float[Array, "*G"]) -> Float[Array, "*G"]:
        """Returns the learning rate of the frames: one for all blocks, or one for each."""
        return rate

    def is_in_use(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks belong to the dictionary now. No other counts as dead."""
        return jnp.ones(len(state.idle_steps), bool)

    # Between steps, on every host.

    def observes(self, step: int) -> bool:
        """Returns whether this step should call `observe`."""
        return False

    def is_due(self, step: int, sums: StepSums) -> bool:
        """Returns whether to call `apply` after this step."""
        raise NotImplementedError

    def apply(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, dict[str, int]]:
        """Returns the state to go on from, and any counts to log."""
        raise NotImplementedError

    def final_metrics(self, sizes: Int[np.ndarray, " G"], used: Int[np.ndarray, "..."]) -> dict[str, Any]:
        """Returns metrics for the run's summary, from each block's size and the blocks that some tokens used."""
        return {}

    # For `bsf plan`.

    @staticmethod
    def state_bytes(sizes: Sizes) -> int:
        """Returns the size of what the callback adds to the state, over all devices."""
        return 0

    @staticmethod
    def working_bytes(frames_bytes: float, batch_bytes: float, restarting_bytes: float) -> float:
        """Returns the memory that `observe` or `apply` takes on a device, given that of restarting every block."""
        return 0
