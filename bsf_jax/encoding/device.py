"""Lets the searches of `bsf_jax.analysis` run on an accelerator. NumPy would take minutes for a large dictionary."""

import jax

from bsf_jax.analysis.device import NUMPY, Device
from bsf_jax.kernels.matmul import matmul


def has_accelerator() -> bool:
    """Returns whether JAX runs on a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def fastest_device() -> Device:
    """Returns the accelerator if there is one. Otherwise NumPy is faster than JAX."""
    return Device(jax.device_put, matmul, jax.lax.top_k) if has_accelerator() else NUMPY
