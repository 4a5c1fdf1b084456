"""A Grassmannian BSF whose blocks are chosen by their first row, the anchor.

z_g = gain_g * D_g x
keep the k blocks of largest z_g[0], if that is positive
reconstruction = the sum of D_g^T z_g over the kept blocks

The anchor finds a feature, as an SAE's latent does. The other rows learn what varies when that feature is present.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Sizes
from bsf_jax.kernels.matmul import matmul
from bsf_jax.model.dictionary import FrameUpdates
from bsf_jax.model.grassmannian import Grassmannian
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Growth, Ranking, Selection

_LOUD_SHARE = 1 / 8  # of the data's principal axes
_MOST_LOUD_AXES = 256
_POWER_ITERATIONS = 6
_FADE_OUT_SHARE = 0.3  # of the run
_EMPHASIS_POWER = 1.5
_TOKEN_WEIGHT_POWER = -0.7
_ERROR_FLOOR = 0.05  # of the batch's mean, so that no token's weight is huge


class Anchored(Grassmannian):
    """Ranks blocks by one row, so selection takes a b-th of the matmul.

    Four things make runs with different seeds find the same blocks.

    - The rows after the anchor learn most from the tokens on which the anchor is strong. They then hold what varies
      within its feature, and not what the feature happens to meet.
    - The loss turns down the data's loudest principal axes. Otherwise many blocks spend rows on those few directions.
    - Tokens that are badly reconstructed count for less. Which of them a block tries to fit is largely chance.
    - Steps are long, and the run ends on the average of its frames.

    Both changes to the loss fade out, so a run finishes on the plain squared error.
    """

    # Long steps with a short memory let a block leave a poor start.
    frame_updates = FrameUpdates(0.5, 0.8, rate_factor=2.2, is_ordered=True, first_row_rate=0.7, is_averaged=True)
    shared_parameters = ("loud_axes",)

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, options, rngs=rngs)
        count = min(int(_LOUD_SHARE * sizes.width), _MOST_LOUD_AXES)
        self.loud_axes = nnx.Param(jnp.zeros((count, sizes.width)))

    def ranking(self) -> Ranking:
        """Scores a block by max(0, gain_g * D_g[0] x)^2."""
        return Ranking(self.frames[...], weights=self.gain[:, None], is_rectified=True)

    @property
    def grows(self) -> bool:
        return False

    def fit_to_sample(self, x: Float[Array, "N d"]) -> None:
        """Finds the loudest principal axes. Each is scaled so that `loss` evens out their variances."""
        count = len(self.loud_axes[...])
        variances, axes = _principal_axes(x, count + 1)
        excess = 1 - variances[count] / jnp.maximum(variances[:count], 1e-30)
        self.loud_axes[...] = axes[:count] * jnp.sqrt(excess.clip(0, 1))[:, None]

    def reconstruct(self, x: Float[Array, "B d"], selection: Selection, growth: Growth) -> Float[Array, "B d"]:
        """Weighs the later rows' gradient in each slot by a power of the anchor's code over the token's norm."""
        squared_ratios = selection.scores / jnp.maximum((x**2).sum(-1, keepdims=True), 1e-30)
        emphasis = squared_ratios ** (_EMPHASIS_POWER / 2)
        return self.operations.reconstruct_tied(self.frames[...], self.gain, selection.active_blocks, x, emphasis)

    def loss(self, residuals: Float[Array, "B d"], growth: Growth) -> Float[Array, ""]:
        """Returns a weighted sum of the squared errors, less most of the part that lies along the loud axes."""
        loud = matmul(residuals, jax.lax.stop_gradient(self.loud_axes[...]).T, self.operations.kernels.dtype)
        fading = jnp.minimum(1, growth.run_left / _FADE_OUT_SHARE)
        errors = (residuals**2).sum(-1) - fading * (loud**2).sum(-1)
        magnitudes = jnp.abs(errors)  # in bfloat16, the difference may round to less than zero
        relative_errors = magnitudes / jnp.maximum(magnitudes.mean(), 1e-30)
        weights = (relative_errors + _ERROR_FLOOR) ** (fading * _TOKEN_WEIGHT_POWER)
        return (jax.lax.stop_gradient(weights) * errors).sum()


def _principal_axes(x: Float[Array, "N d"], count: int) -> tuple[Float[Array, " count"], Float[Array, "count d"]]:
    """Returns the largest second moments and their axes, by subspace iteration. A full eigensolver is slow."""
    moments = matmul(x.T, x) / len(x)
    basis = jax.random.normal(jax.random.key(0), (len(moments), min(2 * count, len(moments))))
    basis = jax.lax.fori_loop(0, _POWER_ITERATIONS, lambda _, basis: jnp.linalg.qr(matmul(moments, basis))[0], basis)
    variances, turn = jnp.linalg.eigh(matmul(basis.T, matmul(moments, basis)))
    return variances[::-1][:count], matmul(basis, turn[:, ::-1][:, :count]).T
