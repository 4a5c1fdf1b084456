"""Checks of a job that need neither its data nor its devices, so that they run before it waits in a queue.

`config.checked` has the checks of one field against another.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ml_collections import ConfigDict

from bsf_jax.config import split_paths
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths


class Devices(NamedTuple):
    """The accelerators that a job will get. The fields are as for `mesh.mesh_shape`."""

    total: int
    node_size: int
    hosts: int


def check_training(config: ConfigDict, devices: Devices | None) -> None:
    """Refuses a checked config with which a run would stop as it starts. `devices` is None if they are not known."""
    data = config.data
    for setting in (data.path, data.text, data.images, config.eval.path):
        check_paths(split_paths(setting))
    if devices or config.mesh.data or config.mesh.model:
        _check_mesh(config, devices)
    on_cpu_only = [name for name, back_end in config.kernels.items() if back_end == "numba"]
    if on_cpu_only and (devices or config.kernels.dtype == "bfloat16"):
        raise BsfError(f"kernels.{on_cpu_only[0]}=numba cannot run in this job: it needs a CPU, and float32.")


def check_paths(names: Iterable[str]) -> None:
    """Refuses the names of inputs or outputs that no machine could open."""
    for name in names:
        if not name.startswith("dataset:"):
            paths.check_scheme(name)


def _check_mesh(config: ConfigDict, devices: Devices | None) -> None:
    from bsf_jax.devices import mesh  # it imports JAX

    given = config.mesh
    fewest = Devices((given.data or 1) * (given.model or 1), node_size=0, hosts=1)
    total, node_size, hosts = devices or fewest
    data, _ = mesh.mesh_shape(total, config.model.num_blocks, given.data, given.model, node_size, hosts)
    if config.train.batch_size:
        mesh.check_batch_divides(config.train.batch_size, data)
    elif data.bit_count() > 1:
        raise BsfError(
            f"The automatic batch size is a power of two, which does not divide among mesh.data={data} devices. "
            f"Set train.batch_size to a multiple of {data}, such as {1024 * data}."
        )
