"""The size to win at: compiled for H100s that are absent, and timed on an accelerator that is present."""

import gc

import jax
import jax.numpy as jnp

from benchmarks import absent, jax_steps, step
from benchmarks.common import HEADLINE, LARGE, Shape, median_seconds, sample_batches
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.kernels.choice import Hardware, Kernels
from bsf_jax.training import footprint

_REFERENCES = {"select": "xla", "energy": "xla", "decode": "dense", "update": "xla"}


def compiled(arguments):
    """Memory and communication on each device, from the compiled program."""
    for data, model in ((1, 1), (1, 8), (1, 64), (8, 8)):
        program = absent.compile_for_h100(LARGE, data, model)
        largest = absent.largest_transfers(program)
        yield {
            "mesh": f"data={data} model={model}",
            "memory (GB)": absent.bytes_per_device(program) / 1e9,
            **{f"largest array over {axis} (elements)": elements for axis, elements in largest.items()},
        }


def plan(arguments):
    """A run's memory as `bsf plan` gives it, against that of its hungriest compiled program."""
    fitted = [LARGE, HEADLINE, Shape(8192, 2304, 8192, 8, 16), Shape(2048, 1024, 65536, 1, 64)]
    shapes = arguments.shapes or [*fitted, Shape(2048, 4096, 16384, 2, 32), Shape(16384, 1536, 6144, 6, 24)]
    references = {f"kernels.{operation}": reference for operation, reference in _REFERENCES.items()}
    for shape in shapes:
        variants = {"": {}} | ({", adaptive": {"model.adaptive": True}} if 2 <= shape.b <= 8 else {})
        trainers, cpu = {}, (make_mesh(shape.G, 1, 1), Hardware.of(jax.devices()[0]))
        for name, settings in variants.items():
            trainers[f"cpu{name}"] = jax_steps.trainer_for(shape, *cpu, **settings)
        for data, model in ((1, 1), (1, 8), (4, 2)):
            for name, settings in (variants | {", no Pallas": references}).items():
                trainers[f"h100 {data}x{model}{name}"] = absent.h100_trainer(shape, data, model, **settings)
        for name, trainer in trainers.items():
            found = absent.most_bytes_per_device(trainer)
            planned = footprint.step_bytes(trainer.config, trainer.sizes, trainer.kernels, *trainer.mesh.shape.values())
            sizes = {"compiled (GB)": found / 1e9, "planned (GB)": planned / 1e9}
            yield {"shape": str(shape), "hardware": name, **sizes, "planned / compiled": planned / found}


def device(arguments):
    """Needs neither data nor a network. Each kernel is also swapped for its reference, to show what it earns."""
    shape = Shape(64, 128, 256, 2, 4) if arguments.toy else (arguments.shapes or [LARGE])[0]
    kernels = jax_steps.trainer_for(shape).kernels
    print(f"  kernels: {kernels}")
    energies = [jax.random.uniform(jax.random.key(0), (shape.B, shape.G))]
    selections = [jax.jit(lambda e, kernels=each: kernels.top_k(e, shape.k)) for each in (kernels, Kernels())]
    ours, xla = (median_seconds(lambda e, f=f: f(e).block_until_ready(), energies, 0.2) for f in selections)
    yield {"what": "selection", "ours (ms)": ours * 1e3, "other (ms)": xla * 1e3, "other / ours": xla / ours}

    batches = list(map(jnp.asarray, sample_batches(arguments.data, shape)))
    seconds = {}
    for operation, reference in _REFERENCES.items():
        if getattr(kernels, operation) == "pallas":
            swapped = jax_steps.ours(shape, **{f"kernels.{operation}": reference})
            seconds[f"step with {operation}={reference}"] = median_seconds(swapped, batches, 0.5)
            del swapped
            gc.collect()
    contenders = ["ours", "while anchored", "afterwards", "floor", "dense torch", "sparsify"]
    seconds |= step.measure(shape, arguments.data, contenders)
    for name, other in seconds.items():
        ours = seconds["ours"]
        yield {
            "what": name,
            "ours (ms)": ours * 1e3,
            "other (ms)": other * 1e3,
            "other / ours": other / ours,
            "tokens/s": shape.B / other,
        }
