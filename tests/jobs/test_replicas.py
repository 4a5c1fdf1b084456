"""Checkpoints of a state whose replicas differ, as they may if devices round differently."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from bsf_jax.devices.mesh import BY_BLOCK, REPLICATED, make_mesh
from bsf_jax.training.checkpoints import Checkpoints, restore


def with_unequal_replicas(array, sharding):
    """Returns the array on the devices, with the last bits changed in every replica but the first."""
    copies = []
    for shard in jax.device_put(array, sharding).addressable_shards:
        bits = np.asarray(shard.data).view(np.uint32) + np.uint32(shard.replica_id)
        copies.append(jax.device_put(bits.view(array.dtype), shard.device))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)


@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4)])
def test_the_first_replica_is_saved_and_passes_its_checksum(tmp_path, shape):
    mesh, rng = make_mesh(8, *shape), np.random.default_rng(0)
    arrays = {"step": np.int32(1), "axes": rng.random((8, 32), "f"), "frames": rng.random((8, 2, 32), "f")}
    shardings = {name: NamedSharding(mesh, BY_BLOCK if name == "frames" else REPLICATED) for name in arrays}
    with Checkpoints(tmp_path / "checkpoints", keep=1, name="run") as checkpoints:
        checkpoints.save(1, jax.tree.map(with_unequal_replicas, arrays, shardings))
    like = {
        name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=shardings[name]) for name, each in arrays.items()
    }
    np.testing.assert_equal(jax.device_get(restore(tmp_path / "checkpoints", like)), arrays)
