"""Dictionaries with an encoder of their own: the vanilla BSF and, with a ReLU, the TopK SAE.

z_g = E_g x + bias_g
keep the k blocks of largest |z_g|; an SAE keeps only positive codes
prediction = offset + the sum of D_g^T z_g over the kept blocks

The encoder never sees the offset, so the output need not lie in the input's space.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Sizes
from bsf_jax.model.dictionary import Arrays, ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Ranking, Selection


class Untied(ShardedDictionary):
    """A free encoder, and orthonormal frames. That loses nothing, since the encoder can undo any change of basis."""

    def __init__(self, sizes: Sizes, operations: Operations, config: ConfigDict, *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, config, rngs=rngs)
        self.encoder = nnx.Param(config.init.encoder_norm * self.frames[...])
        self.bias = nnx.Param(jnp.zeros((sizes.num_blocks, sizes.block_size)))

    def ranking(self) -> Ranking:
        return Ranking(self.sizes.kind.rule, self.encoder[...], jnp.ones(self.sizes.num_blocks), self.bias[...])

    def gates(self, selection: Selection) -> Float[Array, "B slots"]:
        """Returns what each slot's code is multiplied by in training: 1 if it is active, and otherwise 0."""
        return selection.is_active.astype(jnp.float32)

    def add_up(
        self, x: Float[Array, "B d"], selection: Selection, emphasis: Float[Array, "B slots"] | None
    ) -> Float[Array, "B d"]:
        def sum_of(rows: slice, gates: Float[Array, "B slots"]) -> Float[Array, "B d"]:
            terms = self.encoder[:, rows], self.bias[:, rows], self.frames[:, rows]
            kernel = self.operations.kernels.reconstruct_untied
            return self.operations.sum_over_shards(kernel, terms, selection.blocks, gates, x)

        gates = self.gates(selection)
        total = sum_of(slice(None), gates)
        if emphasis is None:
            return total
        # The kernels have no emphasis for a free encoder. This term is zero, and corrects the later rows' gradient.
        correction = sum_of(slice(1, None), (emphasis - 1) * jax.lax.stop_gradient(gates))
        return total + (correction - jax.lax.stop_gradient(correction))

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        usual_norm = jnp.sqrt((self.encoder[...] ** 2).sum(-1).mean())
        return {"frames": frames, "encoder": usual_norm * frames, "bias": 0}

    def exported_terms(self) -> Arrays:
        gain = jnp.ones(self.sizes.num_blocks)
        return {"frames": self.frames[...], "encoder": self.encoder[...], "bias": self.bias[...], "gain": gain}

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        return {
            "frames": terms["frames"],
            "encoder": terms["encoder"] * terms["gain"][:, None, None],
            "bias": terms["bias"],
        }
