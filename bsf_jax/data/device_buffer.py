"""A shuffle buffer that the model fills on this host's devices, so that no activation ever reaches the host."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt16

from bsf_jax.data.capture import Captured, run_passes
from bsf_jax.data.passes import Pass
from bsf_jax.formats.site import Site
from bsf_jax.formats.store import DTYPE
from bsf_jax.lm import LanguageModel

# The buffer holds the bits of each number. XLA:CPU would turn all of a bfloat16 buffer into float32 at every write.
BITS = np.uint16
_AXIS = "devices"
_BY_DEVICE = PartitionSpec(_AXIS)


class DeviceBuffer:
    """The activations of some passes at some sites. It runs the passes, and each device keeps what it computed."""

    def __init__(self, model: LanguageModel, sites: Sequence[Site], passes: Sequence[Pass]):
        self._mesh = Mesh(np.array(jax.local_devices()), (_AXIS,))
        rows = np.concatenate([each.rows.reshape(self._mesh.size, -1) for each in passes], axis=1)
        slots = np.flatnonzero(rows >= 0)
        self._slot_of_row = np.empty(len(slots), np.int32)
        self._slot_of_row[rows.ravel()[slots]] = slots

        self._by_site = [None] * len(sites)
        filled = 0
        unchecked: list[Captured] = []
        for outputs in run_passes(model, passes, sites):
            for index, each in enumerate(outputs):
                self._by_site[index] = _write(self._by_site[index], each.activations, filled, rows.shape[1], self._mesh)
            filled += outputs[0].rows.size // self._mesh.size
            for each in unchecked:  # this waits for the pass before, while the devices already have the next
                each.check_finite()
            unchecked = outputs
        for each in unchecked:
            each.check_finite()

    def take(self, rows: Int[np.ndarray, "devices n"]) -> list[list[Float[Array, "n d"]]]:
        """For each site, gives each of `jax.local_devices()` the activations of its own rows."""
        slots = self._slot_of_row[rows].ravel()
        return [[shard.data for shard in _take(each, slots, self._mesh).addressable_shards] for each in self._by_site]


@functools.partial(jax.jit, static_argnames=("slots", "mesh"), donate_argnames="buffer")
def _write(
    buffer: UInt16[Array, "devices slots d"] | None,
    sequences: Float[Array, "n T d"],
    first_slot: Int[Array, ""],
    slots: int,
    mesh: Mesh,
) -> UInt16[Array, "devices slots d"]:
    """Writes a pass into the buffer, in place. The first pass makes the buffer."""
    by_device = sequences.view(BITS).reshape(mesh.size, -1, sequences.shape[2])
    if buffer is None:
        buffer = jnp.zeros((mesh.size, slots, sequences.shape[2]), BITS)
    written = jax.lax.dynamic_update_slice_in_dim(buffer, by_device, first_slot, axis=1)
    return jax.lax.with_sharding_constraint(written, NamedSharding(mesh, _BY_DEVICE))


@functools.partial(jax.jit, static_argnames="mesh")
def _take(buffer: UInt16[Array, "devices slots d"], slots: Int[Array, " N"], mesh: Mesh) -> Float[Array, "N d"]:
    """Each device gives the rows that it holds, and zeros for the others. So the sum over devices is exact."""

    def on_device(mine: UInt16[Array, "1 slots d"], slots: Int[Array, " N"]) -> Float[Array, "n d"]:
        own_slots = slots - jax.lax.axis_index(_AXIS) * mine.shape[1]
        found = mine[0].at[own_slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum_scatter(found.view(DTYPE), _AXIS, tiled=True)

    return jax.shard_map(on_device, mesh=mesh, in_specs=(_BY_DEVICE, PartitionSpec()), out_specs=_BY_DEVICE)(
        buffer, slots
    )
