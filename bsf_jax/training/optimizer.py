"""Adam for subspaces, as optax transformations. Every block is updated on its own, so shards never communicate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Kernels
from bsf_jax.model import grassmann

MOMENTUM_DECAY, POWER_DECAY, EPSILON = 0.8, 0.95, 1e-16
_ENCODER_RATE_SHARE = 0.3  # of the frames' rate
# For parameters that are single numbers: their rates, as shares of the angle through which a step turns a frame.
_RATE_SHARES = {"log_gain": 0.05, "log_threshold": 0.02, "bias": 0.2, "offset": 0.02}


class BlockMoments(NamedTuple):
    momentum: Float[Array, "G ..."]
    power: Float[Array, " G"]  # the running mean square of a block's gradient


def project_to_tangent() -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(lambda gradient, frames: grassmann.tangent(frames, gradient))


def scale_by_block_adam() -> optax.GradientTransformation:
    """Adam with one second moment a block: no basis is favoured, and the state is half the size.

    There is no bias correction, so a revived block restarts from zeros. The two decays nearly cancel each other's bias.
    """

    def init(blocks: Float[Array, "G ..."]) -> BlockMoments:
        return BlockMoments(jnp.zeros_like(blocks), jnp.zeros(len(blocks)))

    def update(
        gradient: Float[Array, "G ..."], moments: BlockMoments, params: Any = None
    ) -> tuple[Array, BlockMoments]:
        within_block = tuple(range(1, gradient.ndim))
        momentum = MOMENTUM_DECAY * moments.momentum + (1 - MOMENTUM_DECAY) * gradient
        power = POWER_DECAY * moments.power + (1 - POWER_DECAY) * (gradient**2).mean(within_block)
        return momentum * jnp.expand_dims(jax.lax.rsqrt(power + EPSILON), within_block), BlockMoments(momentum, power)

    return optax.GradientTransformation(init, update)


def retract() -> optax.GradientTransformation:
    """Bends an update so that it lands on orthonormal frames. It goes last in a chain."""
    return optax.stateless_with_tree_map(lambda move, frames: grassmann.orthonormalize(frames + move) - frames)


def step_frames(
    kernels: Kernels, frames: Float[Array, "G b d"], gradient: Float[Array, "G b d"], moments: BlockMoments, rate: Array
) -> tuple[Float[Array, "G b d"], BlockMoments]:
    """`rate` is one for all blocks, or one for each."""
    if kernels.update == "pallas":
        update, constants = kernels.pallas("update", "update_frames"), (MOMENTUM_DECAY, POWER_DECAY, EPSILON)
        frames, momentum, power = update(frames, gradient, *moments, jnp.broadcast_to(rate, len(frames)), constants)
        return frames, BlockMoments(momentum, power)
    chain = optax.chain(project_to_tangent(), scale_by_block_adam(), optax.scale(-rate[..., None, None]), retract())
    empty = optax.EmptyState()
    updates, (_, moments, _, _) = chain.update(gradient, (empty, moments, empty, empty), frames)
    return optax.apply_updates(frames, updates), moments


def step_all(
    kernels: Kernels,
    has_unused_rows: bool,
    params: dict[str, Array],
    gradients: Any,
    moments: dict[str, BlockMoments],
    rate: Array,
) -> tuple[dict[str, Array], dict[str, BlockMoments]]:
    stepped, moments, angle = {}, dict(moments), rate * params["frames"].shape[2] ** 0.5
    for name, values in params.items():
        if name == "frames":
            # Adam's step has one length for each block, and the few rows of a small one would take all of it.
            own_rate = rate * jnp.sqrt(grassmann.sizes(values) / values.shape[1]) if has_unused_rows else rate
            stepped[name], moments[name] = step_frames(kernels, values, gradients[name], moments[name], own_rate)
        else:
            direction, moments[name] = scale_by_block_adam().update(gradients[name], moments[name])
            own_rate = rate * _ENCODER_RATE_SHARE if name == "encoder" else angle * _RATE_SHARES[name]
            stepped[name] = values - own_rate * direction
    return stepped, moments
