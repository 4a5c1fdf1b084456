"""A Grassmannian BSF whose blocks are chosen by their first row, the anchor.

z_g = gain_g * D_g (x - offset)
keep the k blocks of largest z_g[0], if that is positive
reconstruction = offset + the sum of D_g^T z_g over the kept blocks

The anchor finds a feature, as an SAE's latent does. The other rows learn what varies when that feature is present.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from bsf_jax.kernels.choice import Sizes
from bsf_jax.kernels.matmul import matmul
from bsf_jax.model.dictionary import Arrays, FrameUpdates
from bsf_jax.model.grassmannian import Grassmannian
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import FULLY_GROWN, Codes, Growth, Ranking, Selection

_LOUD_SHARE = 1 / 4  # of the data's principal axes
_MOST_LOUD_AXES = 256
_LEAST_AXIS_WEIGHT = 0.1  # with less, a model's very loudest axes are badly reconstructed
_POWER_ITERATIONS = 6
_FADE_OUT_SHARE = 0.3  # of the run
_EMPHASIS_POWER = 1.5
_TOKEN_WEIGHT_POWER = -0.7
_ERROR_FLOOR = 0.05  # of the batch's mean, so that no token's weight is huge
_OFFSET_RATE = 0.02  # as a share of the angle by which a step turns a frame


class Anchored(Grassmannian):
    """Ranks blocks by one row, so selection takes a b-th of the matmul.

    These make runs with different seeds find the same blocks. `training/duplicates.py` keeps a feature in one block.

    - The rows after the anchor learn most from the tokens on which the anchor is strong. They then hold what varies
      within its feature, and not what the feature happens to meet.
    - The loss turns down the data's loudest principal axes. Otherwise many blocks spend rows on those few directions.
    - Tokens that are badly reconstructed count for less. Which of them a block tries to fit is largely chance.
    - The centre is learnt, as an offset. The mean of a run's first batches differs with the seed.
    - Steps are long, and the run ends on the average of its frames.

    Both changes to the loss fade out, so a run finishes on the plain squared error.
    """

    # Long steps with a short memory let a block leave a poor start.
    frame_updates = FrameUpdates(0.5, 0.8, rate_factor=2.2, is_ordered=True, first_row_rate=0.7, is_averaged=True)
    shared_parameters = ("loud_axes", "offset")

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, options, rngs=rngs)
        # Very narrow data has no loud axis. It gets a row of zeros, since a checkpoint cannot hold an empty array.
        self.loud_axes = nnx.Param(jnp.zeros((max(1, _loud_count(sizes.width)), sizes.width)))
        self.offset = nnx.Param(jnp.zeros(sizes.width))

    def ranking(self) -> Ranking:
        """Scores a block by max(0, gain_g * D_g[0] x)^2."""
        return Ranking(self.frames[...], weights=self.gain[:, None], is_rectified=True)

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        return super().encode(x - self.offset[...])

    def decode(self, codes: Codes) -> Float[Array, "B d"]:
        return super().decode(codes) + self.offset[...]

    def __call__(
        self, x: Float[Array, "B d"], kept: Bool[Array, " B"], growth: Growth = FULLY_GROWN
    ) -> tuple[Float[Array, "B d"], Selection]:
        """The offset learns only where it is added. A gradient through the blocks would cost another pass over them."""
        offset = self.offset[...]
        reconstruction, selection = super().__call__(x - jax.lax.stop_gradient(offset), kept, growth)
        return reconstruction + offset, selection

    @property
    def grows(self) -> bool:
        return False

    def fit_to_sample(self, x: Float[Array, "N d"]) -> None:
        """Finds the loudest principal axes. Each is scaled so that `loss` evens out their variances."""
        count = _loud_count(self.sizes.width)
        if not count:
            return
        variances, axes = _principal_axes(x, count + 1)
        excess = 1 - variances[count] / jnp.maximum(variances[:count], 1e-30)
        self.loud_axes[...] = axes[:count] * jnp.sqrt(excess.clip(0, 1 - _LEAST_AXIS_WEIGHT))[:, None]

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

    def learning_rates(self, rate: Float[Array, ""]) -> Arrays:
        return super().learning_rates(rate) | {"offset": _OFFSET_RATE * self.angle_per_step(rate)}

    def exported_offset(self) -> Float[Array, " d"]:
        return self.offset[...]

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        return super().parameters_from(terms) | {"offset": terms.get("offset", np.zeros_like(terms["frames"][0, 0]))}


def _loud_count(width: int) -> int:
    return min(int(_LOUD_SHARE * width), _MOST_LOUD_AXES)


def _principal_axes(x: Float[Array, "N d"], count: int) -> tuple[Float[Array, " count"], Float[Array, "count d"]]:
    """Returns the largest second moments and their axes, by subspace iteration. A full eigensolver is slow."""
    moments = matmul(x.T, x) / len(x)
    basis = jax.random.normal(jax.random.key(0), (len(moments), min(2 * count, len(moments))))
    basis = jax.lax.fori_loop(0, _POWER_ITERATIONS, lambda _, basis: jnp.linalg.qr(matmul(moments, basis))[0], basis)
    variances, turn = jnp.linalg.eigh(matmul(basis.T, matmul(moments, basis)))
    return variances[::-1][:count], matmul(basis, turn[:, ::-1][:, :count]).T
