"""Checks each Pallas kernel against its reference on the real device, before a run trusts it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from bsf_jax.devices import hosts
from bsf_jax.kernels import trials
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.model import geometry
from bsf_jax.training.optimizer import BlockMoments, adam_for, step_frames

_DISTINCT_FRAMES = 61  # making all of them orthonormal would take more memory than a step does


def verified_on_all_hosts(kernels: Kernels, config: ConfigDict, sizes: Sizes, tokens: int) -> Kernels:
    """Returns the kernels that pass on every host. `sizes` and `tokens` are one device's share."""
    update_trial = functools.partial(_update_trial, config.optimizer)
    return trials.verified(kernels, config.kernels, sizes, tokens, update_trial, hosts.gather)


def _update_trial(
    settings: ConfigDict, kernels: Kernels, reference: Kernels, sizes: Sizes, tokens: int
) -> tuple[Any, Any]:
    distinct = geometry.span(trials.noise(0, _DISTINCT_FRAMES, sizes.block_size, sizes.width))
    frames = distinct[jnp.arange(sizes.num_blocks) % _DISTINCT_FRAMES]
    second_moment = 1 + trials.noise(2, *adam_for("frames", settings).init(frames).second_moment.shape) / 2
    moments = BlockMoments(trials.noise(1, *frames.shape), second_moment)
    gradient = trials.noise(3, *frames.shape)
    rate = jnp.float32(0.3 / sizes.width**0.5)

    def sample(arrays: Any) -> Any:
        return jax.tree.map(lambda array: array[trials.sampled_rows(sizes.num_blocks)], arrays)

    found = sample(step_frames(kernels, settings, frames, gradient, moments, rate))
    return found, step_frames(reference, settings, sample(frames), sample(gradient), sample(moments), rate)
