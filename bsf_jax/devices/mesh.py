"""The (data, model) mesh, and what is sharded along each axis."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from bsf_jax.errors import BsfError

DATA = "data"  # the axis along which a batch is divided
MODEL = "model"  # the axis along which the blocks are divided
BY_TOKEN = PartitionSpec(DATA)
BY_BLOCK = PartitionSpec(MODEL)
BY_DEVICE = PartitionSpec((DATA, MODEL))
REPLICATED = PartitionSpec()
_GATHERED_BYTES = 2**27


def mesh_shape(
    available: int, num_blocks: int, data: int = 0, model: int = 0, node_size: int = 0, hosts: int = 1
) -> tuple[int, int]:
    """Returns the sizes of the data and model axes. One that is given as 0 is worked out.

    With neither given, the model axis takes as many of a node's `node_size` devices as divide the blocks. Activations
    are exchanged along it several times a step, so it should not cross the network between nodes.
    """
    most = available // data if data else math.gcd(available, node_size)
    model = model or math.gcd(max(1, most), num_blocks)
    data = data or max(1, available // model)
    if data * model > available:
        raise BsfError(
            f"A mesh of data={data} by model={model} needs {data * model} devices, and there are {available}."
        )
    if data * model < available and (data, model, hosts) != (1, 1, 1):
        raise BsfError(f"A mesh of data={data} by model={model} would leave some of the {available} devices idle.")
    if num_blocks % model:
        raise BsfError(f"model.num_blocks={num_blocks} does not divide among mesh.model={model} devices.")
    return data, model


def make_mesh(num_blocks: int, data: int = 0, model: int = 0) -> Mesh:
    """Returns the mesh of all hosts' devices."""
    node_sizes = collections.Counter(map(_node_of, jax.devices())).values()
    node_size = math.gcd(*node_sizes)
    data, model = mesh_shape(jax.device_count(), num_blocks, data, model, node_size, hosts=jax.process_count())
    devices = sorted(jax.devices(), key=_node_of)[: data * model]
    # Over several GPU nodes or TPU slices there is no torus to fit, and jax.make_mesh refuses them.
    if len(node_sizes) > 1:
        return Mesh(np.reshape(devices, (data, model)), (DATA, MODEL))
    return Mesh(mesh_utils.create_device_mesh((data, model), devices, allow_split_physical_axes=True), (DATA, MODEL))


def _node_of(device: Any) -> int:
    """Devices with the same number share fast links: they are the GPUs of one machine, or one slice of TPUs."""
    return getattr(device, "slice_index", 0)


def local_mesh(num_blocks: int) -> Mesh:
    """Returns the mesh of this host's devices alone, for work that hosts divide among themselves."""
    data, model = mesh_shape(jax.local_device_count(), num_blocks)
    return Mesh(np.reshape(jax.local_devices(), (data, model)), (DATA, MODEL))


def blocks_to_host(array: Shaped[Array, "G ..."], mesh: Mesh) -> Shaped[np.ndarray, "G ..."]:
    """Returns a sharded array in NumPy, on every host. It comes in pieces, so that no device ever holds it all."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = mesh.shape[MODEL]
    whole = np.empty((shards, len(array) // shards, *array.shape[1:]), array.dtype)
    size = min(whole.shape[1], max(1, _GATHERED_BYTES // whole[:, 0].nbytes))
    piece = jax.jit(
        lambda array, start: jax.lax.dynamic_slice_in_dim(array.reshape(whole.shape), start, size, 1),
        out_shardings=NamedSharding(mesh, REPLICATED),
    )
    for start in np.minimum(np.arange(0, whole.shape[1], size), whole.shape[1] - size):
        whole[:, start : start + size] = piece(array, start)
    return whole.reshape(array.shape)


def batch_sharding(mesh: Mesh, batch_size: int) -> NamedSharding:
    """Returns how a batch arrives on the mesh.

    Where the batch divides evenly, each device is sent its own rows, so each host reads only those. The step then
    spreads them along `model`.
    """
    check_batch_divides(batch_size, mesh.shape[DATA])
    return NamedSharding(mesh, BY_TOKEN if batch_size % mesh.size else BY_DEVICE)


def check_batch_divides(batch_size: int, data: int) -> None:
    """Raises a `BsfError` unless a batch divides evenly along a data axis of this size."""
    if batch_size % data:
        raise BsfError(f"train.batch_size={batch_size} does not divide among mesh.data={data} devices.")


def from_first_device(array: Shaped[Array, "..."], mesh: Mesh) -> Shaped[Array, "..."]:
    """Gives every device the first device's copy of a replicated array.

    Each device computes such an array for itself. Two that use different kernels may round it differently.
    """

    def broadcast(copy: Array) -> Array:
        is_first = jax.lax.axis_index((DATA, MODEL)) == 0
        return jax.lax.psum(jnp.where(is_first, copy, 0), (DATA, MODEL))

    return array if mesh.size == 1 else on_each_shard(broadcast, mesh, REPLICATED, REPLICATED)(array)


def on_each_shard(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Returns a function that runs `function` on each device's share of its arguments, as `jax.shard_map` does."""
    if mesh.size == 1:  # XLA:CPU would still copy the gradient through an all-reduce
        return function
    # Pallas kernels do not declare how their outputs vary over the mesh.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
