"""All that a run carries from one step to the next. Its position in the data follows from the step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from bsf_jax.devices.mesh import BY_BLOCK, REPLICATED
from bsf_jax.formats.normalization import Normalization
from bsf_jax.training.optimizer import BlockMoments


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    step: Int[Array, ""]  # how many steps are done
    normalization: Normalization
    params: dict[str, Array]  # the dictionary's parameters, by name
    moments: dict[str, BlockMoments]  # for each parameter that learns by its gradient
    idle_steps: Int[Array, " G"]  # since the block was last selected
    revived_at: Int[Array, " G"]  # the step of the block's last restart, or 0
    evidence: Any = None  # what the run's `Upkeep` gathers, as arrays with a row for each block
    average_frames: Any = None  # only where the kind averages its frames: see `averaging.py`


def state_shardings(mesh: Mesh, params: Mapping[str, PartitionSpec], moments: Mapping[str, PartitionSpec]) -> Any:
    """Returns how each field of the state lies on the mesh."""
    specs = {"step": REPLICATED, "normalization": REPLICATED, "params": params, "moments": moments}
    by_field: dict[str, Any] = dict.fromkeys(TrainState._fields, BY_BLOCK) | specs
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), TrainState(**by_field))
