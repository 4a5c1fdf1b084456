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
    target_normalization: Normalization | None  # only where the target is not the input
    params: dict[str, Array]  # the dictionary's parameters, by name
    moments: dict[str, BlockMoments]  # for each parameter that learns by its gradient
    idle_steps: Int[Array, " G"]  # since the block was last selected
    revived_at: Int[Array, " G"]  # the step at which the block's rows were last replaced, or 0
    evidence: Any = None  # what adaptive blocks gather, as arrays with a row for each block


class StepSums(NamedTuple):
    """What a step reports. The first four are sums over the tokens that pass the mask."""

    error: Any
    variance: Any  # about the training mean
    tokens: Any
    active: Any
    dead_share: Any
    learning_rate: Any


def state_shardings(mesh: Mesh, params: Mapping[str, PartitionSpec], moments: Mapping[str, PartitionSpec]) -> Any:
    """Returns how each field of the state lies on the mesh."""
    specs: dict[str, Any] = dict.fromkeys(TrainState._fields, BY_BLOCK)
    specs |= dict.fromkeys(("step", "normalization", "target_normalization"), REPLICATED)
    specs |= {"params": params, "moments": moments}
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), TrainState(**specs))
