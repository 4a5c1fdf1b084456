"""BatchTopK blocks. A token may use more blocks than k, or fewer.

Training keeps the k B longest codes of a batch of B tokens. Afterwards there is no batch, so a block is active above
one threshold, which has followed the shortest code that training kept.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bsf_jax.model.dictionary import Arrays
from bsf_jax.model.selection import Growth, Selection
from bsf_jax.model.thresholded import Thresholded

_THRESHOLD_RATE = 0.1  # the share of the way to a batch's cut-off that the threshold moves at each step


class BatchTopK(Thresholded):
    """A free encoder whose blocks compete across the whole batch. All blocks have the same threshold."""

    def select_for_training(self, x: Float[Array, "B d"], kept: Bool[Array, " B"], growth: Growth) -> Selection:
        """Makes active the best blocks of the batch: k for each token that passes the mask."""
        candidates = super().select_for_training(x, kept, growth)
        scores = jnp.where(kept[:, None], candidates.scores, 0)
        cut_off = jnp.sort(scores.ravel(), descending=True)[self.sizes.k * kept.sum() - 1]
        return candidates._replace(is_active=(scores >= cut_off) & (scores > 0))

    def before_update(self, gradients: Arrays, selection: Selection, kept: Bool[Array, " B"]) -> Arrays:
        """Moves the threshold towards the shortest active code. A score is (norm / threshold)^2."""
        lowest = selection.scores.min(where=selection.is_active, initial=jnp.inf)
        self.log_threshold[...] += _THRESHOLD_RATE * jnp.where(jnp.isfinite(lowest), jnp.log(lowest) / 2, 0)
        return gradients
