"""Dictionaries in which a block is active when its code is longer than the block's own threshold."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from bsf_jax.kernels.choice import Sizes
from bsf_jax.model.dictionary import Arrays
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Codes, Ranking, Selection
from bsf_jax.model.untied import Untied

_SLOTS_PER_ACTIVE_BLOCK = 4
_LEAST_THRESHOLD = 1e-12  # scores are divided by the threshold, and a plain ReLU's is zero
_THRESHOLD_RATE = 0.02  # as a share of the angle by which a step turns a frame
_EDGE_WIDTH = 0.05  # of a threshold's soft edge, in the logarithm of a code's norm
_SPARSITY_FEEDBACK = 0.1


class Thresholded(Untied):
    """Applies thresholds, and does not learn them. k is the number of blocks that are active on average."""

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, options, rngs=rngs)
        self.log_threshold = nnx.Param(jnp.zeros(sizes.num_blocks))

    def ranking(self) -> Ranking:
        """Scores a block by |E_g x + bias_g|^2 / threshold_g^2."""
        ranking = super().ranking()
        return ranking._replace(weights=ranking.weights * jnp.exp(-self.log_threshold[...])[:, None])

    def is_active(self, scores: Float[Array, "B slots"]) -> Bool[Array, "B slots"]:
        return scores > 1

    @property
    def slots(self) -> int:
        """Shapes are static, so only this many of a token's best blocks are compared with their thresholds."""
        return min(self.sizes.num_blocks, _SLOTS_PER_ACTIVE_BLOCK * self.sizes.k)

    @property
    def grows(self) -> bool:
        return False

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        return super().restarted_values(frames) | {"log_threshold": self.log_threshold[...].mean()}

    def exported_terms(self) -> Arrays:
        return super().exported_terms() | {"threshold": jnp.exp(self.log_threshold[...])}

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        return super().parameters_from(terms) | {"log_threshold": np.log(terms["threshold"].clip(_LEAST_THRESHOLD))}


class GroupLasso(Thresholded):
    """Learns a threshold for each block, and keeps k active on average. Rectified, it is a JumpReLU SAE.

    The gradient only moves thresholds against each other. Their common level follows the number of active blocks
    directly, so there is no penalty to tune.
    """

    def gates(self, selection: Selection) -> Float[Array, "B slots"]:
        """Returns exactly 0 or 1 for each slot, with the gradient of a soft edge at the threshold."""
        log_threshold = self.log_threshold[...][selection.blocks]
        zero_with_gradient = log_threshold - jax.lax.stop_gradient(log_threshold)
        return super().gates(selection) - _edge_slope(selection.scores) * zero_with_gradient

    def learning_rates(self, rate: Float[Array, ""]) -> Arrays:
        return super().learning_rates(rate) | {"log_threshold": _THRESHOLD_RATE * self.angle_per_step(rate)}

    def before_update(self, gradients: Arrays, selection: Selection, kept: Bool[Array, " B"]) -> Arrays:
        """Raises all thresholds if too many blocks were active, and takes their common level out of the gradient."""
        target = self.sizes.k * kept.sum()
        excess = (selection.is_active.sum() - target) / jnp.maximum(target, 1)
        self.log_threshold[...] += _SPARSITY_FEEDBACK * jnp.clip(excess, -1, 1)

        # The price of an active block is the Lagrange multiplier at which the common level has no gradient.
        gradient = gradients["log_threshold"]
        slopes = jnp.zeros_like(gradient).at[selection.blocks].add(_edge_slope(selection.scores) * kept[:, None])
        price = gradient.sum() / (slopes.sum() + 1e-20)
        return gradients | {"log_threshold": gradient - price * slopes}


class SoftGroupLasso(Thresholded):
    """Shortens each active code by its block's threshold. It can be imported, and not trained."""

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        selection, coordinates = self.select_and_project(x)
        threshold_over_norm = jax.lax.rsqrt(selection.scores)
        return selection.codes(coordinates * (1 - threshold_over_norm)[..., None])


def _edge_slope(scores: Float[Array, "B slots"]) -> Float[Array, "B slots"]:
    """Returns how fast a soft gate closes as the logarithm of its threshold rises."""
    gate = jax.nn.sigmoid(0.5 * jnp.log(scores) / _EDGE_WIDTH)
    return gate * (1 - gate) / _EDGE_WIDTH
