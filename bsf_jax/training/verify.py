"""Checks each Pallas kernel against its reference on the real device, before a run trusts it."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bsf_jax import hosts
from bsf_jax.errors import BsfError
from bsf_jax.kernels import trials
from bsf_jax.kernels.choice import OPERATIONS, Kernels, Sizes
from bsf_jax.model import grassmann
from bsf_jax.training.optimizer import BlockMoments, step_frames

_log = logging.getLogger(__name__)
_DISTINCT_FRAMES = 61  # making all of them orthonormal would take more memory than a step does


def verified(kernels: Kernels, requests: Mapping[str, str], sizes: Sizes, tokens: int) -> Kernels:
    """Returns the kernels to train with. `sizes` and `tokens` are one device's share.

    A kernel that fails gives way to its reference if it was "auto", and stops the run if it was named.
    """
    for operation in OPERATIONS:
        if getattr(kernels, operation) != "pallas":
            continue
        trial = _update_trial if operation == "update" else trials.TRIALS[operation]
        failures = hosts.gather(functools.partial(trials.failure_of, operation, trial, kernels, sizes, tokens))
        # All hosts must run the same program, so a failure on one counts for all.
        if failure := next(filter(None, failures), None):
            message = f"The Pallas kernel for kernels.{operation} failed its check on this device: {failure}"
            if requests[operation] != "auto":
                raise BsfError(message)
            _log.warning(f"{message} Using the reference instead.")
            kernels = trials.with_reference(kernels, operation)
    return kernels


def _update_trial(kernels: Kernels, reference: Kernels, sizes: Sizes, tokens: int) -> tuple[Any, Any]:
    distinct = grassmann.span(trials.noise(0, _DISTINCT_FRAMES, sizes.block_size, sizes.width))
    frames = distinct[jnp.arange(sizes.num_blocks) % _DISTINCT_FRAMES]
    moments = BlockMoments(trials.noise(1, *frames.shape), 1 + trials.noise(2, sizes.num_blocks) / 2)
    inputs = frames, trials.noise(3, *frames.shape), moments
    rate = jnp.float32(0.3 / sizes.width**0.5)

    def sample(arrays: Any) -> Any:
        return jax.tree.map(lambda array: array[trials.sampled_rows(sizes.num_blocks)], arrays)

    return sample(step_frames(kernels, *inputs, rate)), step_frames(reference, *sample(inputs), rate)
