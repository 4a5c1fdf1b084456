"""Holds a thresholded dictionary at its target sparsity.

The gradient only moves thresholds against each other. Their common level follows the number of active blocks directly,
so the target is met throughout a run, with no penalty to tune.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.model.dictionary import Output
from bsf_jax.model.untied import edge_slope

_FEEDBACK = 0.1


def at_equal_sparsity(gradient: Float[Array, " G"], output: Output, kept: Bool[Array, " B"]) -> Float[Array, " G"]:
    """Adds the gradient of a price on active blocks: the Lagrange multiplier at which the common level is at rest."""
    closing = jnp.zeros_like(gradient).at[output.blocks].add(edge_slope(output.energies) * kept[:, None])
    return gradient - closing * gradient.sum() / (closing.sum() + 1e-20)


def level_change(active: Int[Array, ""], target: Int[Array, ""]) -> Float[Array, ""]:
    """What to add to every threshold's logarithm. Both counts are over a batch."""
    return _FEEDBACK * jnp.clip((active - target) / jnp.maximum(target, 1), -1, 1)
