"""Dictionaries with a free encoder, in which a block is active when its score is above its own threshold.

k is the number of blocks that are active on average. The classes differ only in how the thresholds learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Sizes
from bsf_jax.model.dictionary import Arrays
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Ranking, Selection
from bsf_jax.model.untied import Untied

_LEAST_THRESHOLD = 1e-12  # scores are divided by the threshold, and a plain ReLU's is zero


class Thresholded(Untied):
    """Holds the thresholds, and applies them."""

    def __init__(self, sizes: Sizes, operations: Operations, config: ConfigDict, *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, config, rngs=rngs)
        self.log_threshold = nnx.Param(jnp.zeros(sizes.num_blocks))
        self.slots_per_k = config.threshold.slots_per_k
        self.feedback = config.threshold.feedback
        self.edge_width = config.threshold.edge_width

    def ranking(self) -> Ranking:
        return super().ranking()._replace(log_threshold=self.log_threshold[...])

    @property
    def slots(self) -> int:
        """Shapes are static, so only this many of a token's best blocks are compared with their thresholds."""
        return min(self.sizes.num_blocks, self.slots_per_k * self.sizes.k)

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        return super().restarted_values(frames) | {"log_threshold": self.log_threshold[...].mean()}

    def exported_terms(self) -> Arrays:
        return super().exported_terms() | {"threshold": jnp.exp(self.log_threshold[...])}

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        return super().parameters_from(terms) | {"log_threshold": np.log(terms["threshold"].clip(_LEAST_THRESHOLD))}


class GroupLasso(Thresholded):
    """Learns a threshold for each block. With a ReLU, it is a JumpReLU SAE.

    The gradient only moves thresholds against each other. Their common level follows the number of active blocks
    directly, so there is no penalty to tune.
    """

    def gates(self, selection: Selection) -> Float[Array, "B slots"]:
        """Returns exactly 0 or 1 for each slot, with the gradient of a soft edge at the threshold."""
        log_threshold = self.log_threshold[...][selection.blocks]
        zero_with_gradient = log_threshold - jax.lax.stop_gradient(log_threshold)
        return super().gates(selection) - self._edge_slopes(selection) * zero_with_gradient

    def before_update(self, gradients: Arrays, selection: Selection, mask: Bool[Array, " B"]) -> Arrays:
        """Raises all thresholds if too many blocks were active, and takes their common level out of the gradient."""
        wanted = self.sizes.k * mask.sum()
        excess = (selection.is_active.sum() - wanted) / jnp.maximum(wanted, 1)
        self.log_threshold[...] += self.feedback * jnp.clip(excess, -1, 1)

        # The price of an active block is the Lagrange multiplier at which the common level has no gradient.
        gradient = gradients["log_threshold"]
        slopes = jnp.zeros_like(gradient).at[selection.blocks].add(self._edge_slopes(selection) * mask[:, None])
        price = gradient.sum() / (slopes.sum() + 1e-20)
        return gradients | {"log_threshold": gradient - price * slopes}

    def _edge_slopes(self, selection: Selection) -> Float[Array, "B slots"]:
        """Returns how fast each soft gate closes as the logarithm of its threshold rises."""
        gate = jax.nn.sigmoid(0.5 * jnp.log(selection.energies) / self.edge_width)
        return gate * (1 - gate) / self.edge_width


class BatchTopK(Thresholded):
    """Trains on the k B best blocks of a batch of B tokens. One common threshold follows that cut-off."""

    untrained_parameters = ("log_threshold",)

    def select_for_training(self, x: Float[Array, "B d"], mask: Bool[Array, " B"], ranking: Ranking) -> Selection:
        """Makes active the best blocks of the batch: k for each token that passes the mask."""
        candidates = super().select_for_training(x, mask, ranking)
        energies = jnp.where(mask[:, None], candidates.energies, 0)
        cut_off = jnp.sort(energies.ravel(), descending=True)[self.sizes.k * mask.sum() - 1]
        return candidates._replace(is_active=(energies >= cut_off) & (energies > 0))

    def before_update(self, gradients: Arrays, selection: Selection, mask: Bool[Array, " B"]) -> Arrays:
        """Moves the threshold towards the lowest active score. An energy is (score / threshold)^2."""
        lowest = selection.energies.min(where=selection.is_active, initial=jnp.inf)
        self.log_threshold[...] += self.feedback * jnp.where(jnp.isfinite(lowest), jnp.log(lowest) / 2, 0)
        return gradients
