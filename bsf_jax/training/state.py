"""All that a run carries from one step to the next. The data's position is the step."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from bsf_jax.formats.normalization import Normalization
from bsf_jax.mesh import BY_BLOCK, REPLICATED
from bsf_jax.training.optimizer import BlockMoments


class TrainState(NamedTuple):
    step: Int[Array, ""]  # how many are done
    normalization: Normalization
    params: dict[str, Array]  # the dictionary's `frames` and `log_gain`
    moments: dict[str, BlockMoments]  # of each of those
    idle_steps: Int[Array, " G"]  # since the block was last selected
    revived_at: Int[Array, " G"]  # the step of the block's last restart, or 0


def state_shardings(mesh: jax.sharding.Mesh) -> Any:
    """A prefix of the state's tree."""
    replicated, by_block = (jax.NamedSharding(mesh, spec) for spec in (REPLICATED, BY_BLOCK))
    specs: list[Any] = [replicated, replicated, by_block, by_block, by_block, by_block]
    return TrainState(*specs)
