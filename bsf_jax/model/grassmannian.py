"""The Grassmannian BSF. Block g has a frame D_g of b orthonormal rows, and a positive gain.

z_g = gain_g * D_g x
keep the k blocks of largest |z_g|, or for anchored blocks of largest z_g[0], if that is positive
reconstruction = the sum of D_g^T z_g over the kept blocks
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model.dictionary import Arrays, ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Ranking, Selection


class Grassmannian(ShardedDictionary):
    """Projects a token onto every block's subspace, and adds up the k best projections."""

    def __init__(self, sizes: Sizes, operations: Operations, config: ConfigDict, *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, config, rngs=rngs)
        self.learnt_gains = config.model.gain
        self.log_gain = nnx.Param(jnp.full(sizes.num_blocks, config.init.log_gain, jnp.float32))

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
        return Ranking(self.sizes.kind.rule, self.frames[...], self.gain)

    def encoder_input(self, x: Float[Array, "B d"]) -> Float[Array, "B d"]:
        """Takes off any offset. That learns only where it is added, since a gradient here would cost another pass."""
        return x if self.offset is None else x - jax.lax.stop_gradient(self.offset[...])

    def add_up(
        self, x: Float[Array, "B d"], selection: Selection, emphasis: Float[Array, "B slots"] | None
    ) -> Float[Array, "B d"]:
        kernel = self.operations.kernels.reconstruct
        return self.operations.sum_over_shards(
            kernel, (self.frames[...], self.gain), selection.active_blocks, x, emphasis
        )

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        return {"frames": frames, "log_gain": self.log_gain[...].max()}

    def exported_terms(self) -> Arrays:
        return {"frames": self.frames[...], "gain": self.gain}

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        if (terms["gain"] < 0).any():
            raise BsfError(f"Block {terms['gain'].argmin()} has a negative gain, so it undoes what it projects.")
        return {"frames": terms["frames"], "log_gain": np.log(terms["gain"].clip(np.finfo(np.float32).tiny))}
