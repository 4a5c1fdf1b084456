"""Builds the whole sharded step for hardware that is not here: compiled for H100, and lowered for TPU."""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from benchmarks.jax_steps import trainer_for
from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import DATA, MODEL
from bsf_jax.kernels.choice import Hardware
from bsf_jax.training.adaptive.decisions import blank_changes

TPU_KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5p", "v6e": "TPU v6 lite"}
_H100_NAME = "NVIDIA H100 80GB HBM3"
# XLA's GpuDeviceInfoProto for the SXM part.
_H100 = {
    "name": _H100_NAME,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), "13.0.0"),
    "dnn_version": "9.12.0",
    "cub_version": "3.1.2",
}
_COLLECTIVE = re.compile(r"= (.*?) (?:all-\w+|all-to-all|reduce-scatter|collective-permute)(?:-start)?\((.*)")


def h100_mesh(data, model):
    facts = " ".join(f"{key}: {json.dumps(value)}" for key, value in _H100.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    target = f'gpu_device_info {{ {facts} {capability} }} platform_name: "CUDA" device_description_str: "{_H100_NAME}"'
    hosts = -(-data * model // 8)
    topology = f"1x{hosts}x{data * model // hosts}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology).devices
    return Mesh(np.reshape(devices, (data, model)), (DATA, MODEL))


def trace(trainer, function="step"):
    state, sizes = trainer.abstract_state(), trainer.sizes
    batch = jax.ShapeDtypeStruct(
        (trainer.config.train.batch_size, sizes.width), jnp.bfloat16, sharding=trainer.batch_sharding
    )
    match function:
        case "initial_state":
            return trainer.initial_state.trace(state.normalization)
        case "step":
            return trainer.step.trace(state, Batch(batch))
        case "observing_step":
            return trainer.step.trace(state, Batch(batch), True)
        case "score":
            return trainer.score.trace(state, Batch(batch))
        case "revive":
            return trainer.callbacks[0].resample.trace(state, Batch(batch))
        case "review":
            return trainer.callbacks[0].change.trace(state, blank_changes(sizes.num_blocks, sizes.block_size))
    raise ValueError(function)


def most_bytes_per_device(trainer):
    """Of the programs that a run's memory peaks in."""
    functions = ("observing_step", "review") if trainer.config.model.adaptive else ("step", "revive")
    return max(bytes_per_device(trace(trainer, function).lower().compile()) for function in functions)


def h100_trainer(shape, data, model, **overrides):
    return trainer_for(shape, h100_mesh(data, model), Hardware("gpu", "9.0"), **overrides)


def compile_for_h100(shape, data, model, function="step", **overrides):
    return trace(h100_trainer(shape, data, model, **overrides), function).lower().compile()


def lower_for_tpu(shape, data, model, kind, function="step", **overrides):
    device = AbstractDevice(TPU_KINDS[kind], 1, "tpu")
    mesh = AbstractMesh((data, model), (DATA, MODEL), (AxisType.Auto,) * 2, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        trainer = trainer_for(shape, mesh, Hardware("tpu"), **overrides)
        return trace(trainer, function).lower(lowering_platforms=("tpu",))


def bytes_per_device(compiled):
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def largest_transfers(compiled):
    """For each mesh axis, the elements of the largest array that a device gives to a collective over it."""
    largest = {DATA: 0, MODEL: 0}
    for arrays, attributes in _COLLECTIVE.findall(compiled.as_text()):
        elements = max(
            math.prod(int(n) for n in shape.split(",") if n) for shape in re.findall(r"\w\[([\d,]*)\]", arrays)
        )
        axis = DATA if f"] {{'{DATA}'}}," in attributes else MODEL  # whatever is not plainly over `data` counts
        largest[axis] = max(largest[axis], elements)
    return largest
