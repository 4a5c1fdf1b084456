"""Adam for subspaces, as optax transformations. Every block is updated on its own, so shards never communicate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Kernels
from bsf_jax.model import geometry

MOMENTUM_DECAY = 0.8
SECOND_MOMENT_DECAY = 0.95
EPSILON = 1e-16


class BlockMoments(NamedTuple):
    """Adam's state for one parameter."""

    momentum: Float[Array, "G ..."]
    second_moment: Float[Array, " G"]  # the running mean square of a block's gradient


def project_to_tangent() -> optax.GradientTransformation:
    """Keeps only the part of a frame's gradient that moves its subspace."""
    return optax.stateless_with_tree_map(lambda gradient, frames: geometry.tangent(frames, gradient))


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
        mean_square = (gradient**2).mean(within_block)
        momentum = MOMENTUM_DECAY * moments.momentum + (1 - MOMENTUM_DECAY) * gradient
        second_moment = SECOND_MOMENT_DECAY * moments.second_moment + (1 - SECOND_MOMENT_DECAY) * mean_square
        scale = jnp.expand_dims(jax.lax.rsqrt(second_moment + EPSILON), within_block)
        return momentum * scale, BlockMoments(momentum, second_moment)

    return optax.GradientTransformation(init, update)


def retract() -> optax.GradientTransformation:
    """Bends an update so that it lands on orthonormal frames. It goes last in a chain."""
    return optax.stateless_with_tree_map(lambda move, frames: geometry.orthonormalize(frames + move) - frames)


def step_frames(
    kernels: Kernels, frames: Float[Array, "G b d"], gradient: Float[Array, "G b d"], moments: BlockMoments, rate: Array
) -> tuple[Float[Array, "G b d"], BlockMoments]:
    """Returns the frames after one step, and their moments. `rate` is one number, or one for each block."""
    if kernels.update == "pallas":
        update = kernels.pallas("update", "update_frames")
        rates = jnp.broadcast_to(rate, len(frames))
        constants = MOMENTUM_DECAY, SECOND_MOMENT_DECAY, EPSILON
        frames, momentum, second_moment = update(frames, gradient, *moments, rates, constants)
        return frames, BlockMoments(momentum, second_moment)
    chain = optax.chain(project_to_tangent(), scale_by_block_adam(), optax.scale(-rate[..., None, None]), retract())
    empty = optax.EmptyState()
    updates, (_, moments, _, _) = chain.update(gradient, (empty, moments, empty, empty), frames)
    return optax.apply_updates(frames, updates), moments


def step_parameters(
    kernels: Kernels,
    params: dict[str, Array],
    gradients: dict[str, Array],
    moments: dict[str, BlockMoments],
    rates: dict[str, Array],
) -> tuple[dict[str, Array], dict[str, BlockMoments]]:
    """Returns the parameters and moments after one step. A parameter with no rate stays as it is."""
    params = dict(params)
    moments = dict(moments)
    for name, rate in rates.items():
        if name == "frames":  # every kind has them, and they stay orthonormal
            params[name], moments[name] = step_frames(kernels, params[name], gradients[name], moments[name], rate)
        else:
            direction, moments[name] = scale_by_block_adam().update(gradients[name], moments[name])
            params[name] -= rate * direction
    return params, moments
