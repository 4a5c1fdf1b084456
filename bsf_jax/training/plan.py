"""What a config needs of named hardware. Nothing is allocated or compiled, and no weights are downloaded."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import psutil
from ml_collections import ConfigDict

from bsf_jax import synthetic
from bsf_jax.config import checked, flatten, from_settings, split_paths
from bsf_jax.data.models import open_model
from bsf_jax.data.passes import Capacity
from bsf_jax.data.pipeline import BATCHES_AHEAD
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.arrays import Arrays
from bsf_jax.formats.paths import to_path
from bsf_jax.kernels.choice import Hardware, choose
from bsf_jax.mesh import mesh_shape
from bsf_jax.training import footprint, warm_start
from bsf_jax.training.build import sizes_of
from bsf_jax.training.defaults import derive_settings

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

_GIB = 2**30
_GPU_SHARE = 0.75  # of its memory, which JAX takes by default
_MARGIN = 1.2  # the estimate may be this far out
_MOST_DEVICES = 2**14
_STORED_ITEM_BYTES = 2


class Device(NamedTuple):
    hardware: Hardware
    usable_bytes: float
    peak_rate: float | None  # dense bfloat16 operations a second, as its maker gives them
    float32_rate: float | None  # a GPU then uses no tensor cores, and a TPU makes six passes in bfloat16

    @property
    def per_host(self) -> int:
        """How many a host usually has."""
        return {"gpu": 8, "tpu": 4}.get(self.hardware.platform, 1)

    def seconds(self, operations: float, dtype: str) -> float | None:
        """The least time that one device needs."""
        rate = self.float32_rate if dtype == "float32" else self.peak_rate
        return rate and operations / rate


def _gpu(compute_capability: str, gibibytes: int, peak_rate: float, float32_rate: float) -> Device:
    return Device(Hardware("gpu", compute_capability), gibibytes * _GIB * _GPU_SHARE, peak_rate, float32_rate)


def _tpu(memory_bytes: float, peak_rate: float) -> Device:
    return Device(Hardware("tpu"), memory_bytes, peak_rate, peak_rate / 6)


DEVICES = {
    "a100-40": _gpu("8.0", 40, 312e12, 19.5e12),
    "a100-80": _gpu("8.0", 80, 312e12, 19.5e12),
    "h100": _gpu("9.0", 79, 989e12, 67e12),
    "h200": _gpu("9.0", 139, 989e12, 67e12),
    "b200": _gpu("10.0", 178, 2250e12, 75e12),
    "v4": _tpu(32 * _GIB, 275e12),
    "v5e": _tpu(16e9, 197e12),
    "v5p": _tpu(95e9, 459e12),
    "v6e": _tpu(32e9, 918e12),
}


def plan(config: ConfigDict, hardware: str, devices: int | None = None) -> dict[str, Any]:
    """Plans for `devices`, or else for the config's mesh, or else for the smallest mesh that fits."""
    has_data = config.data.path or config.data.text or config.data.images
    config = checked(from_settings(flatten(config) | ({} if has_data else {"data.path": "none"})))
    if config.train.start_from:
        warm_start.inherit(config, warm_start.settings_of(warm_start.load_parent(config)))
        if not config.model.k:
            raise BsfError(f"{config.train.start_from} has thresholds and no k. For a plan, set model.k.")
    device = _device(hardware)
    if config.data.dtype == "auto":
        config.data.dtype = "float32" if device.hardware.platform == "cpu" else "bfloat16"
    width, model = _inspect(config, bool(has_data))
    config.update_from_flattened_dict(derive_settings(config, width, config.train.tokens))
    sizes = sizes_of(config, width)
    kernels = choose(config.kernels, device.hardware, sizes)
    batch_size = config.train.batch_size
    buffer_bytes = _STORED_ITEM_BYTES * width * min(config.data.shuffle_tokens, config.train.tokens)
    shuffles_on_devices = model is not None and model.backend == "jax"

    def memory(shape: tuple[int, int]) -> dict[str, int]:
        """In bytes, on each device."""
        count = shape[0] * shape[1]
        step = footprint.step_bytes(config, sizes, kernels, *shape)
        data = (BATCHES_AHEAD + 1) * _STORED_ITEM_BYTES * batch_size * width // count
        weights, working = _model_bytes(model, config.data, device, count) if model else (0, 0)
        if shuffles_on_devices:
            data += buffer_bytes // count
        # The model's passes and the steps take turns, so their working memory is not needed at once.
        busiest = max(step, footprint.state_bytes(config, sizes, shape[1]) + working)
        parts = {"step_bytes": step, "model_bytes": weights, "pass_bytes": working, "data_bytes": data}
        return parts | {"device_bytes": weights + data + busiest}

    def fits(shape: tuple[int, int]) -> bool:
        return batch_size % shape[0] == 0 and _MARGIN * memory(shape)["device_bytes"] <= device.usable_bytes

    counts = [2**power for power in range(_MOST_DEVICES.bit_length())]
    node_size = device.per_host if device.hardware.platform == "gpu" else 0  # a slice of TPUs is linked throughout
    shapes = []
    for count in counts:  # the default mesh first, and then those that shard the blocks further
        default = mesh_shape(count, sizes.num_blocks, node_size=node_size)
        wider = [shards for shards in counts if default[1] < shards <= count and sizes.num_blocks % shards == 0]
        shapes += [default, *((count // shards, shards) for shards in wider)]
    smallest = next(filter(fits, shapes), None)
    if devices or config.mesh.data or config.mesh.model:
        available = devices or (config.mesh.data or 1) * (config.mesh.model or 1)
        shape = mesh_shape(available, sizes.num_blocks, config.mesh.data, config.mesh.model, node_size)
    else:
        shape = smallest or (1, 1)

    steps = config.train.tokens // batch_size
    step_operations = steps * batch_size * footprint.operations_per_token(sizes, kernels)
    _, operations_per_token = model.cost(config.data.layer, 1, config.data.context_length) if model else (0, 0)
    model_operations = steps * batch_size * operations_per_token
    seconds = device.seconds(step_operations, kernels.dtype), device.seconds(model_operations, config.data.dtype)
    hosts = -(-shape[0] * shape[1] // device.per_host)
    held_out_bytes = hosts * _STORED_ITEM_BYTES * width * config.eval.tokens
    return {
        "hardware": hardware.lower(),
        "sizes": sizes._asdict() | {"kind": config.model.kind, "is_tied": sizes.kind.is_tied},
        "model": model and {"name": model.repository.name, "backend": model.backend, "dtype": model.dtype},
        "steps": steps,
        "batch_size": batch_size,
        "kernels": str(kernels),
        "mesh": {"data": shape[0], "model": shape[1]},
        **memory(shape),
        "usable_bytes": round(device.usable_bytes),
        "fits": fits(shape),
        "smallest_mesh": smallest and {"data": smallest[0], "model": smallest[1]},
        "host_bytes": held_out_bytes + (0 if shuffles_on_devices else 3 * buffer_bytes),
        "workdir_bytes": footprint.disk_bytes(config, sizes),
        "store_bytes": config.train.tokens * store.bytes_per_token(width),
        "operations": step_operations + model_operations,
        "model_operations": model_operations,
        "least_seconds": device.peak_rate and sum(filter(None, seconds)) / (shape[0] * shape[1]),
    }


def _model_bytes(model: "LanguageModel", data: ConfigDict, device: Device, count: int) -> tuple[int, int]:
    """On each of `count` devices: the weights, which each host holds once, and a pass's working memory."""
    positions = max(data.context_length, Capacity.of(device.hardware.platform, 1).positions)
    weights, _ = model.cost(data.layer, min(count, device.per_host), data.context_length)
    return weights, model.working_bytes(positions, data.context_length)


def _device(name: str) -> Device:
    if name.lower() == "cpu":
        return Device(Hardware.of(jax.devices("cpu")[0]), psutil.virtual_memory().total, None, None)
    if name.lower() not in DEVICES:
        raise BsfError(f"The hardware {name} is not one of {', '.join(DEVICES)}, cpu.")
    return DEVICES[name.lower()]


def _inspect(config: ConfigDict, has_data: bool) -> tuple[int, "LanguageModel | None"]:
    """Returns the data's width, and the model if it is streamed. It reads only headers."""
    data = config.data
    if data.path.startswith(synthetic.PREFIX):
        return synthetic.parse(data.path).width, None
    if has_data and data.path:
        first = to_path(split_paths(data.path)[0])
        is_store = (first / store.HEADER).exists()
        return store.Store(first).contents.width if is_store else Arrays(split_paths(data.path)).width, None
    is_stream = data.text or data.images
    if not is_stream and data.width:
        return data.width, None
    if not data.model:
        raise BsfError("A plan needs the data's width. Set data.path, data.model or data.width.")
    model = open_model(data)
    if not is_stream:
        return model.width, None
    model.check_site(data.layer, data.context_length, data.site)
    return model.width, model
