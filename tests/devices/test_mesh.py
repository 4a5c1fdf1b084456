import types

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from bsf_jax.devices import mesh


@pytest.mark.parametrize(
    ("devices", "node_size", "given", "expected"),
    [
        (8, 8, {}, (1, 8)),
        (64, 8, {}, (8, 8)),
        (24, 6, {}, (12, 2)),
        (64, 8, {"model": 64}, (1, 64)),
        (64, 8, {"data": 2}, (2, 32)),
    ],
)
def test_the_default_model_axis_stays_inside_a_node(monkeypatch, devices, node_size, given, expected):
    nodes = devices // node_size
    gpus = [types.SimpleNamespace(slice_index=index % nodes) for index in range(devices)]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    monkeypatch.setattr(mesh, "Mesh", lambda grid, axes: grid)
    monkeypatch.setattr(mesh.mesh_utils, "create_device_mesh", lambda shape, gpus, **_: mesh.np.reshape(gpus, shape))
    grid = mesh.make_mesh(1024, **given)
    assert grid.shape == expected
    assert given or all(len({gpu.slice_index for gpu in row}) == 1 for row in grid)


def test_every_device_gets_the_first_ones_copy():
    grid = mesh.make_mesh(2, data=2, model=2)
    copies = [jax.device_put(np.float32([0.1, 7]) + index, device) for index, device in enumerate(grid.devices.flat)]
    replicated = jax.make_array_from_single_device_arrays((2,), NamedSharding(grid, mesh.REPLICATED), copies)
    agreed = jax.jit(lambda array: mesh.from_first_device(array, grid))(replicated)
    assert [shard.data.tolist() for shard in agreed.addressable_shards] == [copies[0].tolist()] * 4
