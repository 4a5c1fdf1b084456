"""One train step, against each baseline at its fastest setting."""

import functools
import gc
import importlib.util
import operator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_steps
from benchmarks.common import HEADLINE, Shape, in_turns, median_seconds, sample_batches

SHAPES = [
    HEADLINE,
    Shape(256, 128, 256, 2, 4),
    Shape(1024, 768, 1024, 4, 16),
    Shape(1024, 768, 8192, 1, 64),
    Shape(1024, 768, 512, 16, 4),
    Shape(1000, 500, 3000, 3, 11),
    Shape(2048, 1280, 2500, 8, 12),
    Shape(1024, 2048, 16384, 4, 32),
    Shape(512, 1024, 2048, 2, 24),
    Shape(3000, 576, 1500, 6, 10),
]
_SLOWDOWN_WORTH_TRYING = 3
_BASELINES = "dense jax", "dense torch", "saelens", "sparsify"


def contenders(shape, **overrides):
    """For each: its name, a function that builds its step, and one that puts a batch on its device."""
    yield "ours", functools.partial(jax_steps.ours, shape, **overrides), jnp.asarray
    anchors = shape._replace(b=1)  # only they are multiplied by every token
    recommended = functools.partial(jax_steps.ours, shape, config="recommended", **overrides)
    yield "while anchored", functools.partial(recommended, kind="anchored"), jnp.asarray
    yield "afterwards", recommended, jnp.asarray
    for dtype in usable_dtypes("jax"):
        yield f"its floor/jax {dtype}", functools.partial(jax_steps.floor, anchors, dtype), jnp.asarray
        yield f"floor/jax {dtype}", functools.partial(jax_steps.floor, shape, dtype), jnp.asarray
        yield f"dense jax/{dtype}", functools.partial(jax_steps.dense, shape, dtype), jnp.asarray
    if not importlib.util.find_spec("torch"):
        return
    from benchmarks import torch_steps

    peers = {"floor/torch ": torch_steps.floor, "dense torch/": torch_steps.dense}
    if importlib.util.find_spec("sae_lens"):
        peers["saelens/"] = torch_steps.saelens
    if importlib.util.find_spec("sparsify"):
        peers["sparsify/"] = torch_steps.sparsify
    for dtype in usable_dtypes("torch"):
        yield f"its floor/torch {dtype}", functools.partial(torch_steps.floor, anchors, dtype), torch_steps.on_device
        for name, build in peers.items():
            yield name + dtype, functools.partial(build, shape, dtype), torch_steps.on_device


@functools.cache
def usable_dtypes(framework):
    """Where a CPU lacks bfloat16 instructions, one step in that type takes minutes. A small matmul tells."""
    if jax.default_backend() != "cpu":
        return ["bfloat16"]
    if framework == "torch":
        from benchmarks.torch_steps import floor, on_device
    else:
        floor, on_device = jax_steps.floor, jnp.asarray
    shape = Shape(256, 768, 512, 4, 1)
    x = [on_device(np.ones((shape.B, shape.d), np.float32))]
    seconds = {dtype: median_seconds(floor(shape, dtype), x, budget=0.2) for dtype in ("float32", "bfloat16")}
    print(f"  {framework}: a bfloat16 matmul takes {seconds['bfloat16'] / seconds['float32']:.1f}x float32's time")
    return [dtype for dtype in seconds if seconds[dtype] < _SLOWDOWN_WORTH_TRYING * seconds["float32"]]


def measure(shape, data, only=None):
    batches = sample_batches(data, shape)
    is_small = shape.G * shape.b * shape.d < 2**23  # so that all contenders fit in memory at once
    is_quick = is_small or jax.default_backend() != "cpu"
    build_once = functools.cache(operator.call) if is_small else operator.call

    def time(name, build, on_device):
        gc.collect()
        seconds = median_seconds(build_once(build), list(map(on_device, batches)), budget=0.5 if is_quick else 3)
        print(f"  {shape}: {name}: {seconds * 1e3:.1f} ms", flush=True)
        return seconds

    wanted = [each for each in contenders(shape) if only is None or each[0].split("/")[0] in only]
    seconds = in_turns({each[0]: functools.partial(time, *each) for each in wanted}, rounds=3 if is_small else 1)
    fastest = {}
    for name, value in seconds.items():
        fastest[name.split("/")[0]] = min(value, fastest.get(name.split("/")[0], value))
    return fastest


def run(arguments):
    for shape in arguments.shapes or SHAPES:
        seconds = measure(shape, arguments.data, arguments.only)
        ours = seconds["ours"]
        baselines = [value for name, value in seconds.items() if name in _BASELINES]
        row = {"shape": str(shape)} | {f"{name} (ms)": value * 1e3 for name, value in seconds.items()}
        if "floor" in seconds:
            row["ours / floor"] = ours / seconds["floor"]
        if "saelens" in seconds:
            row["saelens / ours"] = seconds["saelens"] / ours
        yield row | ({"fastest baseline / ours": min(baselines) / ours} if baselines else {})
