"""All that a run carries from one step to the next. The data's position is the step."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from bsf_jax.formats.normalization import Normalization
from bsf_jax.mesh import BY_BLOCK, REPLICATED
from bsf_jax.training.adaptive.evidence import Evidence
from bsf_jax.training.optimizer import BlockMoments


class TrainState(NamedTuple):
    step: Int[Array, ""]  # how many are done
    normalization: Normalization
    params: dict[str, Array]  # the dictionary's, by name
    moments: dict[str, BlockMoments]  # of each of those
    idle_steps: Int[Array, " G"]  # since the block was last selected
    revived_at: Int[Array, " G"]  # the step of the block's last restart, or 0
    evidence: Evidence | None = None  # for the next review of adaptive blocks


def param_specs(names: Iterable[str]) -> dict[str, jax.sharding.PartitionSpec]:
    return {name: REPLICATED if name == "offset" else BY_BLOCK for name in names}


def state_shardings(mesh: jax.sharding.Mesh, params: Iterable[str]) -> Any:
    """A prefix of the state's tree."""
    specs: list[Any] = [REPLICATED, REPLICATED, param_specs(params), param_specs(params), *[BY_BLOCK] * 3]
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), TrainState(*specs))
