"""Where a search for the largest dot products runs. `bsf_jax.encoding.device` gives an accelerator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import libraries


class Device(NamedTuple):
    """The operations that NumPy and JAX spell differently."""

    put: Callable[[np.ndarray], Any]  # moves an array to the device
    matmul: Callable[[Any, Any], Any]
    top_k: Callable[[Any, int], Any]


def top_k(values: Float[np.ndarray, "n m"], k: int) -> tuple[Float[np.ndarray, "n k"], Int[np.ndarray, "n k"]]:
    """Returns each row's k largest values and their columns, largest first. A tie goes to the lower column."""
    best = libraries.top_k(values, k)
    return np.take_along_axis(values, best, 1), best


NUMPY = Device(np.asarray, np.matmul, top_k)
