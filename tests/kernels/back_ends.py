"""The Pallas back ends, in their race-detecting interpreters or, where one is at hand, on the real device."""

import jax
import pytest

from bsf_jax.kernels.choice import OLDEST_JAX_FOR_GPU, Kernels

needs_new_jax = pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_GPU, reason="needs jax 0.11.2 and Python 3.12")
TPU, GPU = pytest.param("tpu"), pytest.param("gpu", marks=needs_new_jax)


def pallas(platform, *operations, dtype="float32"):
    if platform == jax.default_backend():
        interpret = None
    elif platform == "tpu":
        from jax.experimental.pallas import tpu

        interpret = tpu.InterpretParams(detect_races=True)
    else:
        from jax.experimental.pallas import mosaic_gpu

        interpret = mosaic_gpu.InterpretGPUParams(detect_races=True)
    return Kernels(**dict.fromkeys(operations, "pallas"), dtype=dtype, platform=platform, interpret=interpret)
