"""What a config needs of named hardware. Nothing is allocated or compiled, and no weights are downloaded."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import psutil
from ml_collections import ConfigDict

from bsf_jax import synthetic
from bsf_jax.config import checked, split_paths, with_settings
from bsf_jax.data.models import open_model
from bsf_jax.data.passes import Capacity
from bsf_jax.data.pipeline import BATCHES_AHEAD
from bsf_jax.devices.mesh import mesh_shape
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.paths import to_path
from bsf_jax.formats.store import DTYPE
from bsf_jax.jobs.preflight import Devices, check_training
from bsf_jax.kernels.choice import Hardware, choose
from bsf_jax.readers.arrays import Arrays
from bsf_jax.training import footprint, warm_start
from bsf_jax.training.build import sizes_of
from bsf_jax.training.defaults import default_reuse, derive_settings
from bsf_jax.training.feed import tokens_to_read
from bsf_jax.training.schedules import steps_by_kind

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

_GIB = 2**30
_GPU_SHARE = 0.75  # of its memory, which JAX takes by default
_MARGIN = 1.2  # the estimate may be this far out
_MOST_DEVICES = 2**14


class Device(NamedTuple):
    """A kind of accelerator, or this machine's CPU."""

    hardware: Hardware
    per_host: int  # how many of them a host usually has
    usable_bytes: float
    peak_rate: float  # dense bfloat16 operations a second, as its maker gives them
    float32_rate: float  # a GPU then uses no tensor cores, and a TPU makes six passes in bfloat16

    def seconds(self, operations: float, dtype: str) -> float:
        """Returns the least time that one device needs for these operations."""
        return operations / (self.float32_rate if dtype == "float32" else self.peak_rate)


def _gpu(compute_capability: str, gibibytes: int, peak_rate: float, float32_rate: float) -> Device:
    return Device(Hardware("gpu", compute_capability), 8, gibibytes * _GIB * _GPU_SHARE, peak_rate, float32_rate)


def _tpu(memory_bytes: float, peak_rate: float) -> Device:
    return Device(Hardware("tpu"), 4, memory_bytes, peak_rate, peak_rate / 6)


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


class _Job:
    """A config on one kind of device, with the settings that a run would work out as it starts.

    A mesh's `shape` is its data and model sizes.
    """

    def __init__(self, config: ConfigDict, device: Device):
        has_data = bool(config.data.path or config.data.text or config.data.images)
        config = checked(with_settings(config, {} if has_data else {"data.path": "none"}))
        if config.train.start_from:
            warm_start.inherit(config, warm_start.load_parent(config))
            if not config.model.k:
                raise BsfError(f"{config.train.start_from} has thresholds and no k. For a plan, set model.k.")
        if config.data.dtype == "auto":
            config.data.dtype = "float32" if device.hardware.platform == "cpu" else "bfloat16"
        width, context_length, self.model = _inspect(config.data, has_data)  # the model is None unless it is streamed
        config.data.width = width
        checked(config)
        reuse = default_reuse(config, self.model) if self.model else 1
        config.update_from_flattened_dict(derive_settings(config, width, config.train.tokens, reuse, context_length))

        self.config = config
        self.device = device
        self.sizes = sizes_of(config, width)
        self.kernels = choose(config.kernels, device.hardware, self.sizes)
        self.node_size = device.per_host if device.hardware.platform == "gpu" else 0  # a TPU slice is linked throughout
        self.token_bytes = DTYPE.itemsize * width
        self.buffer_bytes = self.token_bytes * min(config.data.shuffle_tokens, tokens_to_read(config))
        self.shuffles_on_devices = self.model is not None and self.model.backend == "jax"

    def memory(self, shape: tuple[int, int]) -> dict[str, int]:
        """Returns the bytes on each device."""
        config = self.config
        count = math.prod(shape)
        step = footprint.step_bytes(config, self.sizes, self.kernels, *shape)
        data = (BATCHES_AHEAD + 1) * self.token_bytes * config.train.batch_size // count
        if self.shuffles_on_devices:
            data += self.buffer_bytes // count
        weights = working = 0
        if self.model:  # each host holds the weights once
            context_length = config.data.context_length
            positions = max(context_length, Capacity.of(self.device.hardware.platform, 1).positions)
            weights, _ = self.model.cost(config.data.layer, min(count, self.device.per_host), context_length)
            working = self.model.working_bytes(positions, context_length)
        # The model's passes and the steps take turns, so their working memory is not needed at once.
        busiest = max(step, footprint.state_bytes(config, self.sizes, shape[1]) + working)
        parts = {"step_bytes": step, "model_bytes": weights, "pass_bytes": working, "data_bytes": data}
        return parts | {"device_bytes": weights + data + busiest}

    def training_operations(self) -> int:
        """Returns the arithmetic of all the steps. Those that rank blocks by their anchors take less."""
        config = self.config
        total = 0
        for kind, count in steps_by_kind(config).items():
            sizes = sizes_of(config, self.sizes.width, kind)
            total += count * footprint.operations_per_token(sizes, choose(config.kernels, self.device.hardware, sizes))
        return total * config.train.batch_size

    def fits(self, shape: tuple[int, int]) -> bool:
        divides_batch = self.config.train.batch_size % shape[0] == 0
        return divides_batch and _MARGIN * self.memory(shape)["device_bytes"] <= self.device.usable_bytes

    def smallest_mesh(self) -> tuple[int, int] | None:
        """For each number of devices, it tries the default mesh, and then those that shard the blocks further."""
        counts = [2**power for power in range(_MOST_DEVICES.bit_length())]
        shapes = []
        for count in counts:
            default = mesh_shape(count, self.sizes.num_blocks, node_size=self.node_size)
            wider = [each for each in counts if default[1] < each <= count and self.sizes.num_blocks % each == 0]
            shapes += [default, *((count // shards, shards) for shards in wider)]
        return next(filter(self.fits, shapes), None)


def plan(config: ConfigDict, hardware: str, devices: int | None = None) -> dict[str, Any]:
    """Returns a job's memory, disk and arithmetic: on `devices`, or the config's mesh, or the smallest that fits."""
    job = _Job(config, _device(hardware))
    config = job.config
    is_cpu = job.device.hardware.platform == "cpu"
    check_training(config, Devices(devices, job.node_size, hosts=1) if devices and not is_cpu else None)
    sizes = job.sizes
    smallest = job.smallest_mesh()
    shape = smallest or (1, 1)
    if devices or config.mesh.data or config.mesh.model:
        available = devices or (config.mesh.data or 1) * (config.mesh.model or 1)
        shape = mesh_shape(available, sizes.num_blocks, config.mesh.data, config.mesh.model, job.node_size)

    steps = config.train.tokens // config.train.batch_size
    step_operations = job.training_operations()
    read = tokens_to_read(config)
    model_operations = read * job.model.cost(config.data.layer, 1, config.data.context_length)[1] if job.model else 0
    seconds = job.device.seconds(step_operations, job.kernels.dtype)
    seconds += job.device.seconds(model_operations, config.data.dtype)
    hosts = -(-math.prod(shape) // job.device.per_host)
    held_out_bytes = hosts * job.token_bytes * config.eval.tokens
    model = job.model and {"name": job.model.repository.name, "backend": job.model.backend, "dtype": job.model.dtype}
    return {
        "hardware": hardware.lower(),
        "sizes": sizes._asdict() | {"kind": config.model.kind, "is_tied": sizes.kind.is_tied},
        "model": model,
        "steps": steps,
        "batch_size": config.train.batch_size,
        "tokens_read": read,
        "reuse": config.data.reuse,
        "kernels": str(job.kernels),
        "mesh": {"data": shape[0], "model": shape[1]},
        **job.memory(shape),
        "usable_bytes": round(job.device.usable_bytes),
        "fits": job.fits(shape),
        "smallest_mesh": smallest and {"data": smallest[0], "model": smallest[1]},
        "host_bytes": held_out_bytes + (0 if job.shuffles_on_devices else 3 * job.buffer_bytes),
        "workdir_bytes": footprint.disk_bytes(config, sizes),
        "store_bytes": config.train.tokens // config.data.reuse * store.bytes_per_token(sizes.width),
        "operations": step_operations + model_operations,
        "model_operations": model_operations,
        "least_seconds": None if is_cpu else seconds / math.prod(shape),  # a CPU's rate is not known
    }


def _device(name: str) -> Device:
    if name.lower() == "cpu":
        return Device(Hardware.of(jax.devices("cpu")[0]), 1, psutil.virtual_memory().total, math.nan, math.nan)
    if name.lower() not in DEVICES:
        raise BsfError(f"The hardware {name} is not one of {', '.join(DEVICES)}, cpu.")
    return DEVICES[name.lower()]


def _inspect(data: ConfigDict, has_data: bool) -> tuple[int, int, "LanguageModel | None"]:
    """Returns the data's width, a saved context length or 0, and the model if it is streamed. It reads only headers."""
    if data.path.startswith(synthetic.PREFIX):
        return synthetic.parse(data.path).width, 0, None
    if has_data and data.path:
        first = to_path(split_paths(data.path)[0])
        if (first / store.HEADER).exists():
            contents = store.Store(first).contents
            return contents.width, contents.site.context_length, None
        arrays = Arrays(split_paths(data.path))
        return arrays.width, arrays.sequence_length, None
    is_stream = data.text or data.images
    if not is_stream and data.width:
        return data.width, 0, None
    if not data.model:
        raise BsfError("A plan needs the data's width. Set data.path, data.model or data.width.")
    model = open_model(data)
    if not is_stream:
        return model.width, 0, None
    model.check_site(data.layer, data.context_length, data.site)
    return model.width, 0, model
