"""The whole `qwen27b` job, compiled for H100s that are not here, beside what `bsf plan` says of it."""

import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import absent, absent_model
from benchmarks.common import Shape
from bsf_jax.config import load_config
from bsf_jax.data import device_buffer
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.plan import plan

_DEVICES_OF_A_HOST = 8
_WIDTH = 5120


def shape_of(config):
    model = config.model
    return Shape(config.train.batch_size, _WIDTH, model.num_blocks, model.block_size, model.k)


def measure(devices):
    """Returns the bytes on each device and the operations for each token, as compiled and as planned."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(absent_model.QWEN_27B))
        config = load_config("qwen27b", {"data.model": folder, "data.text": "corpus"})
        planned = plan(config, "h100", devices)
    model = absent_model.without_weights(absent_model.QWEN_27B)
    capture = absent_model.measure_on_h100(model, config.data.layer, _DEVICES_OF_A_HOST, config.data.context_length)
    trainer = absent.h100_trainer(shape_of(config), *planned["mesh"].values(), **{"model.kind": config.model.kind})
    step = absent.trace(trainer).lower().compile()
    step_bytes = max(
        absent.bytes_per_device(step), absent.bytes_per_device(absent.trace(trainer, "revive").lower().compile())
    )
    state_bytes = step.memory_analysis().alias_size_in_bytes
    buffer_bytes, taking_bytes = _buffer_bytes(config, devices)
    busiest = max(step_bytes, state_bytes + capture["working_bytes"], state_bytes + taking_bytes)
    return {
        "devices": devices,
        "compiled (GB)": (capture["weight_bytes"] + buffer_bytes + busiest) / 1e9,
        "planned (GB)": planned["device_bytes"] / 1e9,
        "operations / twice the weights": capture["operations"] / capture["twice_the_parameters"],
        "planned / counted operations": planned["model_operations"] / config.train.tokens / capture["operations"],
    }


def run(arguments):
    return map(measure, (8, 64))


def _buffer_bytes(config, devices):
    """Returns the bytes of one device's share of the shuffle buffer, and those of taking a batch from it."""
    mesh = Mesh(absent.h100_mesh(1, _DEVICES_OF_A_HOST).devices.ravel(), ("devices",))
    slots = derive_settings(config, _WIDTH, config.train.tokens)["data.shuffle_tokens"] // devices
    by_device = NamedSharding(mesh, PartitionSpec("devices"))
    buffer = jax.ShapeDtypeStruct((mesh.size, slots, _WIDTH), device_buffer.BITS, sharding=by_device)
    rows = jax.ShapeDtypeStruct((config.train.batch_size * mesh.size // devices,), jnp.int32)
    taking = device_buffer._take.trace(buffer, rows, mesh).lower().compile()
    held = slots * _WIDTH * buffer.dtype.itemsize
    return held, absent.bytes_per_device(taking) - held
