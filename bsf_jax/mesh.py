"""The (data, model) mesh, and what is sharded along each axis."""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec

from bsf_jax.errors import BsfError

DATA, MODEL = "data", "model"
BY_TOKEN = PartitionSpec(DATA)
BY_BLOCK = PartitionSpec(MODEL)
REPLICATED = PartitionSpec()


def make_mesh(num_blocks: int, data: int = 0, model: int = 0) -> Mesh:
    """An axis of 0 is worked out. The model axis is preferred: it exchanges activations, and the other gradients."""
    available = jax.device_count()
    model = model or math.gcd(max(1, available // (data or 1)), num_blocks)
    data = data or max(1, available // model)
    if data * model > available:
        raise BsfError(
            f"A mesh of data={data} by model={model} needs {data * model} devices, and there are {available}."
        )
    if data * model < available and (data, model) != (1, 1):
        raise BsfError(f"A mesh of data={data} by model={model} would leave some of the {available} devices idle.")
    if num_blocks % model:
        raise BsfError(f"model.num_blocks={num_blocks} does not divide among mesh.model={model} devices.")
    return jax.make_mesh((data, model), (DATA, MODEL), (AxisType.Auto,) * 2, devices=jax.devices()[: data * model])


def check_memory(mesh: Mesh, dictionary_floats: int) -> None:
    """Refuses a dictionary whose frames, momentum and gradient alone would not fit."""
    needed = 3 * 4 * dictionary_floats / mesh.shape[MODEL]
    host_share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / len(mesh.local_devices)
    available = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", host_share)
    if needed > available:
        raise BsfError(
            f"The dictionary needs over {needed / 1e9:.1f} GB on each device, which has {available / 1e9:.1f} GB. "
            "Use fewer blocks, or more devices along mesh.model."
        )


def on_each_shard(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    if mesh.size == 1:  # XLA:CPU would still copy the gradient through an all-reduce
        return function
    # Pallas kernels do not declare how their outputs vary over the mesh.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
