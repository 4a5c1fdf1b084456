"""Dictionaries with an encoder of their own: the vanilla BSF and, rectified, the TopK SAE.

z_g = E_g x + bias_g
keep the k blocks of largest |z_g|; an SAE keeps only positive codes
reconstruction = offset + the sum of D_g^T z_g over the kept blocks
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from bsf_jax.kernels.choice import Sizes
from bsf_jax.kernels.matmul import matmul
from bsf_jax.model.dictionary import Arrays, ShardedDictionary
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import Codes, Growth, Ranking, Selection

_FIRST_ENCODER_NORM = 0.25
_ENCODER_RATE = 0.3  # as a share of the frames' rate
_BIAS_RATE = 0.2  # as a share of the angle by which a step turns a frame
_OFFSET_RATE = 0.02  # likewise


class Untied(ShardedDictionary):
    """A free encoder, and orthonormal frames. That loses nothing, since the encoder can undo any change of basis."""

    shared_parameters = ("offset",)

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        super().__init__(sizes, operations, options, rngs=rngs)
        self.encoder = nnx.Param(_FIRST_ENCODER_NORM * self.frames[...])
        self.bias = nnx.Param(jnp.zeros((sizes.num_blocks, sizes.block_size)))
        self.offset = nnx.Param(jnp.zeros(sizes.width))

    @property
    def grows(self) -> bool:
        """An SAE only loses by growth."""
        return not self.sizes.kind.is_rectified

    def ranking(self) -> Ranking:
        """Scores a block by |E_g x + bias_g|^2."""
        return Ranking(self.encoder[...], jnp.ones_like(self.bias[...]), self.bias[...], self.sizes.kind.is_rectified)

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        """Returns z_g = E_g x + bias_g, for each token's active blocks."""
        selection, coordinates = self.select_and_project(x)
        return selection.codes(coordinates)

    def decode(self, codes: Codes) -> Float[Array, "B d"]:
        return super().decode(codes) + self.offset[...]

    def reconstruct(self, x: Float[Array, "B d"], selection: Selection, growth: Growth) -> Float[Array, "B d"]:
        terms = self.encoder[...], self.bias[...], self.frames[...]
        return self.operations.reconstruct_untied(*terms, selection.blocks, self.gates(selection), x) + self.offset[...]

    def gates(self, selection: Selection) -> Float[Array, "B slots"]:
        """Returns what each slot's code is multiplied by in training: 1 if it is active, and otherwise 0."""
        return selection.is_active.astype(jnp.float32)

    def learning_rates(self, rate: Float[Array, ""]) -> Arrays:
        angle = self.angle_per_step(rate)
        return {
            "frames": rate,
            "encoder": _ENCODER_RATE * rate,
            "bias": _BIAS_RATE * angle,
            "offset": _OFFSET_RATE * angle,
        }

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        usual_norm = jnp.sqrt((self.encoder[...] ** 2).sum(-1).mean())
        return {"frames": frames, "encoder": usual_norm * frames, "bias": 0}

    def exported_terms(self) -> Arrays:
        # The file's mean includes the offset, and is taken off the input. The bias makes up for that.
        bias = self.bias[...] + matmul(self.encoder[...], self.offset[...])
        gain = jnp.ones(self.sizes.num_blocks)
        return {"frames": self.frames[...], "encoder": self.encoder[...], "bias": bias, "gain": gain}

    def exported_offset(self) -> Float[Array, " d"]:
        return self.offset[...]

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        encoder = terms["encoder"] * terms["gain"][:, None, None]
        offset = terms.get("offset", np.zeros(encoder.shape[2], np.float32))
        bias = terms["bias"] - encoder @ offset
        return {"frames": terms["frames"], "encoder": encoder, "bias": bias, "offset": offset}
