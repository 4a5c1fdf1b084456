"""What a config needs of named hardware. Nothing is allocated or compiled, and no weights are downloaded."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import psutil
from ml_collections import ConfigDict

from bsf_jax import synthetic
from bsf_jax.config import checked, flatten, from_settings, split_paths
from bsf_jax.data.inputs import open_model
from bsf_jax.data.pipeline import BATCHES_AHEAD
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.arrays import Arrays
from bsf_jax.formats.paths import to_path
from bsf_jax.kernels.choice import Hardware, choose
from bsf_jax.mesh import mesh_shape
from bsf_jax.training import footprint
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.step import sizes_of

_GIB = 2**30
_GPU_SHARE = 0.75  # of its memory, which JAX takes by default
_MARGIN = 1.2  # the estimate may be this far out
_MOST_DEVICES = 2**14
_DEVICES_OF_A_HOST = 4  # as on a TPU. A GPU node often has 8, and so needs less.


class Device(NamedTuple):
    hardware: Hardware
    usable_bytes: float
    peak_rate: float | None  # dense bfloat16 operations a second, as its maker gives them


DEVICES = {
    "a100-40": Device(Hardware("gpu", "8.0"), 40 * _GIB * _GPU_SHARE, 312e12),
    "a100-80": Device(Hardware("gpu", "8.0"), 80 * _GIB * _GPU_SHARE, 312e12),
    "h100": Device(Hardware("gpu", "9.0"), 79 * _GIB * _GPU_SHARE, 989e12),
    "h200": Device(Hardware("gpu", "9.0"), 139 * _GIB * _GPU_SHARE, 989e12),
    "b200": Device(Hardware("gpu", "10.0"), 178 * _GIB * _GPU_SHARE, 2250e12),
    "v4": Device(Hardware("tpu"), 32 * _GIB, 275e12),
    "v5e": Device(Hardware("tpu"), 16e9, 197e12),
    "v5p": Device(Hardware("tpu"), 95e9, 459e12),
    "v6e": Device(Hardware("tpu"), 32e9, 918e12),
}


class _Data(NamedTuple):
    width: int
    model_cost: Callable[[int], tuple[int, int]] = lambda _: (0, 0)  # of a streamed model, given a host's devices


def plan(config: ConfigDict, hardware: str, devices: int | None = None) -> dict[str, Any]:
    """For `devices`, or else for the config's mesh, or else for the smallest mesh that fits."""
    has_data = config.data.path or config.data.text or config.data.images
    config = checked(from_settings(flatten(config) | ({} if has_data else {"data.path": "none"})))
    device, data = _device(hardware), _inspect(config, bool(has_data))
    config.update_from_flattened_dict(derive_settings(config, data.width, config.train.tokens))
    sizes = sizes_of(config, data.width)
    kernels, batch_size = choose(config.kernels, device.hardware, sizes), config.train.batch_size

    def device_bytes(shape: tuple[int, int]) -> int:
        waiting = (BATCHES_AHEAD + 1) * 2 * batch_size * data.width // (shape[0] * shape[1])
        model_bytes = data.model_cost(min(shape[0] * shape[1], _DEVICES_OF_A_HOST))[0]
        return footprint.step_bytes(config, sizes, kernels, *shape) + waiting + model_bytes

    def fits(shape: tuple[int, int]) -> bool:
        return batch_size % shape[0] == 0 and _MARGIN * device_bytes(shape) <= device.usable_bytes

    counts = [2**power for power in range(_MOST_DEVICES.bit_length())]
    shapes = [(count // model, model) for count in counts for model in counts[::-1] if model <= count]
    smallest = next((shape for shape in shapes if sizes.num_blocks % shape[1] == 0 and fits(shape)), None)
    if devices or config.mesh.data or config.mesh.model:
        available = devices or (config.mesh.data or 1) * (config.mesh.model or 1)
        shape = mesh_shape(available, sizes.num_blocks, config.mesh.data, config.mesh.model)
    else:
        shape = smallest or (1, 1)
    steps = config.train.tokens // batch_size
    operations = steps * batch_size * (footprint.operations_per_token(sizes, kernels) + data.model_cost(1)[1])
    return {
        "hardware": hardware.lower(),
        "sizes": sizes._asdict(),
        "steps": steps,
        "batch_size": batch_size,
        "kernels": str(kernels),
        "mesh": {"data": shape[0], "model": shape[1]},
        "step_bytes": footprint.step_bytes(config, sizes, kernels, *shape),
        "device_bytes": device_bytes(shape),
        "usable_bytes": round(device.usable_bytes),
        "fits": fits(shape),
        "smallest_mesh": smallest and {"data": smallest[0], "model": smallest[1]},
        "host_bytes": 2 * data.width * (3 * min(config.data.shuffle_tokens, config.train.tokens) + config.eval.tokens),
        "workdir_bytes": footprint.disk_bytes(config, sizes),
        "store_bytes": config.train.tokens * store.bytes_per_token(data.width),
        "operations": operations,
        "least_seconds": device.peak_rate and operations / (device.peak_rate * shape[0] * shape[1]),
    }


def _device(name: str) -> Device:
    if name.lower() == "cpu":
        return Device(Hardware.of(jax.devices("cpu")[0]), psutil.virtual_memory().total, None)
    if name.lower() not in DEVICES:
        raise BsfError(f"The hardware {name} is not one of {', '.join(DEVICES)}, cpu.")
    return DEVICES[name.lower()]


def _inspect(config: ConfigDict, has_data: bool) -> _Data:
    """Reads only headers."""
    data = config.data
    if data.path.startswith(synthetic.PREFIX):
        return _Data(synthetic.parse(data.path).width)
    if has_data and data.path:
        first = to_path(split_paths(data.path)[0])
        is_store = (first / store.HEADER).exists()
        return _Data(store.Store(first).contents.width if is_store else Arrays(split_paths(data.path)).width)
    is_stream = data.text or data.images
    if not is_stream and data.width:
        return _Data(data.width)
    if not data.model:
        raise BsfError("A plan needs the data's width. Set data.path, data.model or data.width.")
    model = open_model(data)
    if not is_stream:
        return _Data(model.width)
    model.check_site(data.layer, data.context_length)
    return _Data(model.width, functools.cache(functools.partial(model.cost, data.layer)))
