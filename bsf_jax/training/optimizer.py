"""Adam for subspaces, as optax transformations. Every block is updated on its own, so shards never communicate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Kernels
from bsf_jax.model import geometry
from bsf_jax.model.dictionary import FrameUpdates

EPSILON = 1e-16
_USUAL = FrameUpdates()


class BlockMoments(NamedTuple):
    """Adam's state for one parameter."""

    momentum: Float[Array, "G ..."]
    second_moment: Float[Array, "G *b"]  # the running mean square of the gradient of a block, or of each of its rows


def project_to_tangent(is_ordered: bool = False) -> optax.GradientTransformation:
    """Keeps only the part of a frame's gradient that changes the model."""
    return optax.stateless_with_tree_map(lambda gradient, frames: geometry.tangent(frames, gradient, is_ordered))


def scale_by_block_adam(settings: FrameUpdates = _USUAL) -> optax.GradientTransformation:
    """Adam with one second moment a block, or a row: no basis of the activations is favoured, and the state is halved.

    There is no bias correction, so a revived block restarts from zeros. The two decays nearly cancel each other's bias.
    """

    def init(blocks: Float[Array, "G ..."]) -> BlockMoments:
        return BlockMoments(jnp.zeros_like(blocks), jnp.zeros(blocks.shape[: 2 if settings.is_ordered else 1]))

    def update(
        gradient: Float[Array, "G ..."], moments: BlockMoments, params: Any = None
    ) -> tuple[Array, BlockMoments]:
        shared_axes = tuple(range(moments.second_moment.ndim, gradient.ndim))
        mean_square = (gradient**2).mean(shared_axes)
        momentum = optax.incremental_update(gradient, moments.momentum, 1 - settings.momentum_decay)
        second_moment = optax.incremental_update(mean_square, moments.second_moment, 1 - settings.second_moment_decay)
        scale = jnp.expand_dims(jax.lax.rsqrt(second_moment + EPSILON), shared_axes)
        return momentum * scale, BlockMoments(momentum, second_moment)

    return optax.GradientTransformation(init, update)


def retract() -> optax.GradientTransformation:
    """Bends an update so that it lands on orthonormal frames. It goes last in a chain."""
    return optax.stateless_with_tree_map(lambda move, frames: geometry.orthonormalize(frames + move) - frames)


def step_frames(
    kernels: Kernels,
    frames: Float[Array, "G b d"],
    gradient: Float[Array, "G b d"],
    moments: BlockMoments,
    rate: Float[Array, "*G"],
    settings: FrameUpdates = _USUAL,
) -> tuple[Float[Array, "G b d"], BlockMoments]:
    """Returns the frames after one step, and their moments. `rate` is one number, or one for each block."""
    row_shares = (settings.first_row_rate, *[1.0] * (frames.shape[1] - 1))
    if kernels.update != "xla":
        rates = jnp.broadcast_to(rate, len(frames))
        constants = settings.momentum_decay, settings.second_moment_decay, EPSILON
        frames, momentum, second_moment = kernels.update_frames(
            frames, gradient, *moments, rates, row_shares, constants
        )
        return frames, BlockMoments(momentum, second_moment)
    descend = optax.scale(-rate[..., None, None] * jnp.array(row_shares)[:, None])
    chain = optax.chain(project_to_tangent(settings.is_ordered), scale_by_block_adam(settings), descend, retract())
    empty = optax.EmptyState()
    updates, (_, moments, _, _) = chain.update(gradient, (empty, moments, empty, empty), frames)
    return optax.apply_updates(frames, updates), moments


def no_moments(name: str, values: Array, settings: FrameUpdates) -> BlockMoments:
    """Returns Adam's first state for a parameter."""
    return scale_by_block_adam(settings if name == "frames" else _USUAL).init(values)


def step_parameters(
    kernels: Kernels,
    settings: FrameUpdates,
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
            terms = params[name], gradients[name], moments[name]
            params[name], moments[name] = step_frames(kernels, *terms, rate, settings)
        else:
            direction, moments[name] = scale_by_block_adam().update(gradients[name], moments[name])
            params[name] -= rate * direction
    return params, moments
