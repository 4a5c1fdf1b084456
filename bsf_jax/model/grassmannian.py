"""The Grassmannian BSF. Block g has a frame D_g of b orthonormal rows, and a positive gain.

z_g = gain_g * D_g x
keep the k blocks of largest |z_g|
reconstruction = the sum of D_g^T z_g over the kept blocks
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model.dictionary import Arrays, ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Codes, Growth, Ranking, Selection

# Growth starts with one active block, whose best gain is exactly 1. The gradient there is only rounding error, which
# Adam would scale up to a full step, and runs on different meshes would part at once.
_FIRST_LOG_GAIN = -0.05
_GAIN_RATE = 0.05  # as a share of the angle by which a step turns a frame


class Grassmannian(ShardedDictionary):
    """Projects a token onto every block's subspace, and adds up the k longest projections."""

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, options, rngs=rngs)
        self.learnt_gains = options.get("gain", "per_block")
        self.log_gain = nnx.Param(jnp.full(sizes.num_blocks, _FIRST_LOG_GAIN if self.grows else 0, jnp.float32))

    @property
    def gain(self) -> Float[Array, " G"]:
        """Each block's gain. Blocks overlap, so plain projections would count what they share twice."""
        log_gain = self.log_gain[...]
        if self.learnt_gains == "none":
            return jnp.ones_like(log_gain)
        if self.learnt_gains == "shared":
            return jnp.full_like(log_gain, jnp.exp(log_gain.mean()))
        return jnp.exp(log_gain)

    def ranking(self) -> Ranking:
        """Scores a block by |gain_g * D_g x|^2."""
        return Ranking(self.frames[...], weights=jnp.repeat(self.gain[:, None], self.sizes.block_size, axis=1))

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        """Returns z_g = gain_g * D_g x, for each token's best blocks."""
        selection, projections = self.select_and_project(x)
        return selection.codes(self.gain[selection.blocks, None] * projections)

    def reconstruct(self, x: Float[Array, "B d"], selection: Selection, growth: Growth) -> Float[Array, "B d"]:
        return self.operations.reconstruct_tied(self.frames[...], self.gain, selection.active_blocks, x)

    def learning_rates(self, rate: Float[Array, ""]) -> Arrays:
        return {"frames": rate, "log_gain": _GAIN_RATE * self.angle_per_step(rate)}

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        return {"frames": frames, "log_gain": self.log_gain[...].max()}

    def exported_terms(self) -> Arrays:
        return {"frames": self.frames[...], "gain": self.gain}

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        if (terms["gain"] < 0).any():
            raise BsfError(f"Block {terms['gain'].argmin()} has a negative gain, so it undoes what it projects.")
        return {"frames": terms["frames"], "log_gain": np.log(terms["gain"].clip(np.finfo(np.float32).tiny))}
