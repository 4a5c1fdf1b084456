"""Checks each Pallas kernel against its reference on the real device, before a run trusts it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bsf_jax import hosts
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.kernels.choice import OPERATIONS, Kernels, Sizes
from bsf_jax.model import grassmann
from bsf_jax.training.optimizer import BlockMoments, step_frames

_log = logging.getLogger(__name__)
_BLOCKS = 256  # only selection's code depends on G
_TOLERANCE = {"select": 0, "energy": 2e-2, "decode": 2e-2, "update": 1e-4}  # the matmuls may round to bfloat16


def verified(kernels: Kernels, requests: Mapping[str, str], sizes: Sizes, tokens: int = 256) -> Kernels:
    """A kernel that fails gives way to its reference if it was "auto", and stops the run if it was named."""
    for operation in OPERATIONS:
        if getattr(kernels, operation) != "pallas":
            continue
        # All hosts must run the same program, so a failure on one counts for all.
        if failure := next(
            filter(None, hosts.gather(functools.partial(_failure, operation, kernels, sizes, tokens))), None
        ):
            message = f"The Pallas kernel for kernels.{operation} failed its check on this device: {failure}"
            if requests[operation] != "auto":
                raise BsfError(message)
            _log.warning(f"{message} Using the reference instead.")
            kernels = _with_reference(kernels, operation)
    return kernels


def _with_reference(kernels: Kernels, operation: str) -> Kernels:
    return dataclasses.replace(kernels, **{operation: getattr(Kernels(), operation)})


def _failure(operation: str, kernels: Kernels, sizes: Sizes, tokens: int) -> str | None:
    run, inputs = _TRIALS[operation](sizes, tokens)
    expected = jax.jit(functools.partial(run, _with_reference(kernels, operation)))(*inputs)
    try:
        found = jax.device_get(jax.jit(functools.partial(run, kernels))(*inputs))
    except Exception as error:  # lowering, compiling and launching each fail in their own way
        return cause_of(error)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(jax.device_get(expected)), strict=True):
        difference = np.abs(ours - theirs).max()
        if not difference <= _TOLERANCE[operation] * np.abs(theirs).max():
            return f"it differs from the reference by {difference:.3g}."
    return None


Trial = tuple[Callable[..., Any], tuple[Any, ...]]


def _select_trial(sizes: Sizes, tokens: int) -> Trial:
    energies = np.random.default_rng(0).random((max(tokens, 4), sizes.num_blocks), np.float32)
    energies[0], energies[1] = 0, np.round(3 * energies[1])
    energies[2, ::7], energies[3, -1] = np.inf, np.nan
    return lambda kernels, energies: kernels.top_k(energies, sizes.k), (energies,)


def _energy_trial(sizes: Sizes, tokens: int) -> Trial:
    frames, gain, x = _random_inputs(sizes, tokens)
    gains = gain[:, None] * jnp.linspace(1, 0.5, sizes.block_size)
    return lambda kernels, frames, gains, x: kernels.encoder(frames, gains)(x)[:, : len(gains)], (frames, gains, x)


def _decode_trial(sizes: Sizes, tokens: int) -> Trial:
    frames, gain, x = _random_inputs(sizes, tokens)
    ids = np.random.default_rng(0).random((tokens, max(sizes.k, 2 * len(frames)))).argsort()[:, : sizes.k]

    def run(kernels: Kernels, frames: Array, gain: Array, blocks: Array, x: Array) -> Any:
        output, backward = jax.vjp(lambda frames, gain: kernels.reconstruct(frames, gain, blocks, x), frames, gain)
        return output, backward(x[::-1])

    return run, (frames, gain, np.sort(np.minimum(ids, len(frames))), x)  # with empty slots, as on a shard


def _update_trial(sizes: Sizes, tokens: int) -> Trial:
    frames, gain, _ = _random_inputs(sizes, tokens)
    gradient, momentum = jax.random.normal(jax.random.key(1), (2, *frames.shape))
    return step_frames, (frames, gradient, BlockMoments(momentum, gain), jnp.float32(0.3 / sizes.width**0.5))


def _random_inputs(sizes: Sizes, tokens: int) -> tuple[Array, Array, Array]:
    keys, num_blocks = jax.random.split(jax.random.key(0), 3), min(sizes.num_blocks, _BLOCKS)
    frames = jax.jit(grassmann.span)(jax.random.normal(keys[0], (num_blocks, sizes.block_size, sizes.width)))
    return frames, 0.5 + jax.random.uniform(keys[1], (num_blocks,)), jax.random.normal(keys[2], (tokens, sizes.width))


_TRIALS = {"select": _select_trial, "energy": _energy_trial, "decode": _decode_trial, "update": _update_trial}
