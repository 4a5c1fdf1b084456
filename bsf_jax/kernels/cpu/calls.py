"""Calls compiled loops from inside a jitted function, on XLA's own buffers and on every core."""

import concurrent.futures
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

_CORES = numba.config.NUMBA_NUM_THREADS
_LEAST_WORK_FOR_A_CORE = 2**21  # in multiplications: less is done before a thread has woken
_workers = concurrent.futures.ThreadPoolExecutor(_CORES, "bsf-kernel")

# Sums may be reordered, so that they vectorise. Full fastmath would also assume that there is no NaN.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
inside_kernels: Any = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def kernel(loop: Callable[..., None]) -> Callable[..., None]:
    """Compiles a loop on its first call. Numba's cache keeps the code for later processes, if it can be used."""
    uncached = numba.njit(loop, nogil=True, **_OPTIONS)
    try:
        cached = numba.njit(loop, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # no folder can be written
        return uncached

    def call(*arguments: Any) -> None:
        try:
            cached(*arguments)
        except (OSError, EOFError, pickle.UnpicklingError):  # a full disk or a damaged file, before the loop began
            uncached(*arguments)

    return call


def call_on_all_cores(
    loop: Callable[..., None],
    items: int,
    work: int,
    outputs: tuple[Any, ...],
    inputs: tuple[Any, ...],
    constants: tuple[Any, ...] = (),
) -> tuple[jax.Array, ...]:
    """Calls `loop(start, stop, *outputs, *inputs, *constants)` on a range of the items for each core.

    Each item has its own part of the outputs, so the result does not depend on the number of cores.

    Args:
        loop: A `kernel`, which writes the outputs.
        items: How many tokens or blocks there are to share out.
        work: About how many multiplications they take in all.
        outputs: Either a `ShapeDtypeStruct` for each array to fill, or arrays to change in place.
        inputs: The arrays to read, or tuples of them.
        constants: Python values.
    """
    cores = max(1, min(_CORES, items, work // _LEAST_WORK_FOR_A_CORE))
    own_range, *other_ranges = itertools.pairwise(items * core // cores for core in range(cores + 1))
    changed = () if isinstance(outputs[0], jax.ShapeDtypeStruct) else outputs

    def run(context: Any, output_buffers: tuple[Any, ...], *buffers: Any) -> None:
        arguments = jax.tree.map(np.asarray, output_buffers + buffers[len(changed) :]) + constants
        others = [_workers.submit(loop, *each, *arguments) for each in other_ranges]
        loop(*own_range, *arguments)
        for other in others:
            other.result()

    aliases = {place: place for place in range(len(changed))}
    return buffer_callback(run, outputs, input_output_aliases=aliases)(*changed, *inputs)
