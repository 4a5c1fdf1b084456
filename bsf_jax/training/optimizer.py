"""Adam for subspaces, as optax transformations. Every block is updated on its own, so shards never communicate.

`settings` is the config's `optimizer` section.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Kernels
from bsf_jax.model import geometry

EPSILON = 1e-16


class BlockMoments(NamedTuple):
    """Adam's state for one parameter."""

    momentum: Float[Array, "G ..."]
    second_moment: Float[Array, "G *b"]  # the running mean square of the gradient of a block, or of each of its rows


def project_to_tangent(is_ordered: bool) -> optax.GradientTransformation:
    """Keeps only the part of a frame's gradient that changes the model."""
    return optax.stateless_with_tree_map(lambda gradient, frames: geometry.tangent(frames, gradient, is_ordered))


def scale_by_block_adam(
    momentum_decay: float, second_moment_decay: float, by_row: bool = False
) -> optax.GradientTransformation:
    """Adam with one second moment a block, or a row: no basis of the activations is favoured, and the state is halved.

    There is no bias correction, so a revived block restarts from zeros. The two decays nearly cancel each other's bias.
    """

    def init(blocks: Float[Array, "G ..."]) -> BlockMoments:
        return BlockMoments(jnp.zeros_like(blocks), jnp.zeros(blocks.shape[: 2 if by_row else 1]))

    def update(
        gradient: Float[Array, "G ..."], moments: BlockMoments, params: Any = None
    ) -> tuple[Array, BlockMoments]:
        shared_axes = tuple(range(moments.second_moment.ndim, gradient.ndim))
        mean_square = (gradient**2).mean(shared_axes)
        momentum = optax.incremental_update(gradient, moments.momentum, 1 - momentum_decay)
        second_moment = optax.incremental_update(mean_square, moments.second_moment, 1 - second_moment_decay)
        scale = jnp.expand_dims(jax.lax.rsqrt(second_moment + EPSILON), shared_axes)
        return momentum * scale, BlockMoments(momentum, second_moment)

    return optax.GradientTransformation(init, update)


def retract() -> optax.GradientTransformation:
    """Bends an update so that it lands on orthonormal frames. It goes last in a chain."""
    return optax.stateless_with_tree_map(lambda move, frames: geometry.orthonormalize(frames + move) - frames)


def adam_for(name: str, settings: ConfigDict) -> optax.GradientTransformation:
    """Returns the Adam of the parameter with this name."""
    if name == "frames":
        return scale_by_block_adam(settings.momentum_decay, settings.second_moment_decay, settings.ordered_rows)
    return scale_by_block_adam(settings.other_momentum_decay, settings.other_second_moment_decay)


def learning_rates(settings: ConfigDict, rate: Float[Array, ""], width: int) -> dict[str, Array]:
    """Returns the rate of each parameter that a dictionary may have, given that of the frames."""
    angle = rate * width**0.5  # by which a step turns a frame
    return {
        "frames": rate,
        "encoder": settings.encoder_rate * rate,
        "log_gain": settings.gain_rate * angle,
        "bias": settings.bias_rate * angle,
        "offset": settings.offset_rate * angle,
        "log_threshold": settings.threshold_rate * angle,
    }


def step_frames(
    kernels: Kernels,
    settings: ConfigDict,
    frames: Float[Array, "G b d"],
    gradient: Float[Array, "G b d"],
    moments: BlockMoments,
    rate: Float[Array, "*G"],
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
    chain = optax.chain(project_to_tangent(settings.ordered_rows), adam_for("frames", settings), descend, retract())
    empty = optax.EmptyState()
    updates, (_, moments, _, _) = chain.update(gradient, (empty, moments, empty, empty), frames)
    return optax.apply_updates(frames, updates), moments


def step_parameters(
    kernels: Kernels,
    settings: ConfigDict,
    params: dict[str, Array],
    gradients: dict[str, Array],
    moments: dict[str, BlockMoments],
    rates: dict[str, Array],
) -> tuple[dict[str, Array], dict[str, BlockMoments]]:
    """Returns the parameters and moments after one step. A parameter with no moments stays as it is."""
    params = dict(params)
    moments = dict(moments)
    for name in moments:
        if name == "frames":  # every kind has them, and they stay orthonormal
            params[name], moments[name] = step_frames(
                kernels, settings, params[name], gradients[name], moments[name], rates[name]
            )
        else:
            direction, moments[name] = adam_for(name, settings).update(gradients[name], moments[name])
            params[name] -= rates[name] * direction
    return params, moments
