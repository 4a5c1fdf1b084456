"""The points at which a method for keeping blocks useful attaches to training.

The methods are in `revival.py`, `duplicates.py` and `adaptive/`. `upkeep_for` in `build.py` chooses one.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.kernels.choice import Sizes
from bsf_jax.training.state import TrainState

if TYPE_CHECKING:
    from bsf_jax.training.step import StepSums, Trainer


class Observation(NamedTuple):
    """What a step saw, before it changed the dictionary."""

    x: Float[Array, "B d"]
    blocks: Int[Array, "B k"]  # those that were added up; -1 in an empty slot
    residuals: Float[Array, "B d"]


class Upkeep:
    """Does nothing at any of the points. A subclass overrides those that it needs. Steps are counted from 1."""

    def __init__(self, trainer: "Trainer"):
        self.trainer = trainer

    # Inside the compiled functions.

    def initial_state(self, state: TrainState) -> TrainState:
        """Returns the state from which a new run starts."""
        return state

    def observe(self, state: TrainState, observation: Observation) -> Any:
        """Returns the state's evidence, with an observation added. It runs in the steps for which `observes`."""
        return state.evidence

    def frame_rates(self, state: TrainState, rate: Float[Array, ""]) -> Float[Array, "*G"]:
        """Returns the learning rate of the frames: one for all blocks, or one for each."""
        return rate

    def is_in_use(self, state: TrainState) -> Bool[Array, " G"]:
        """Returns which blocks belong to the dictionary now. No other counts as dead."""
        return jnp.ones(len(state.idle_steps), bool)

    # Between steps, on every host.

    def observes(self, step: int) -> bool:
        """Returns whether this step should call `observe`."""
        return False

    def is_due(self, step: int, sums: "StepSums") -> bool:
        """Returns whether to call `tend` after this step."""
        return False

    def tend(self, state: TrainState, batch: Float[Array, "B d"], step: int) -> tuple[TrainState, dict[str, int]]:
        """Changes some blocks. Returns the new state, and any counts to log."""
        return state, {}

    def final_metrics(self, sizes: Int[np.ndarray, " G"], used: Int[np.ndarray, "..."]) -> dict[str, Any]:
        """Returns metrics for the run's summary, from each block's size and the blocks that some tokens used."""
        return {}

    # For `bsf plan`.

    @staticmethod
    def evidence_bytes(sizes: Sizes) -> int:
        """Returns the size of the evidence, over all devices."""
        return 0

    @staticmethod
    def tending_bytes(frames_bytes: float, batch_bytes: float, restarting_bytes: float) -> float:
        """Returns the memory that `observe` or `tend` takes on a device. By default, that of restarting blocks."""
        return restarting_bytes
