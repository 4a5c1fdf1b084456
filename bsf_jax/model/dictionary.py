"""What every dictionary on the devices has in common. `docs/extending.md` shows how to add a kind."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from bsf_jax.devices.mesh import BY_BLOCK, REPLICATED
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model import geometry
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import FULLY_GROWN, Codes, Growth, Ranking, Selection

Arrays = dict[str, Any]  # a dictionary's parameters, their gradients or its exported terms, by name


class FrameUpdates(NamedTuple):
    """How the optimiser treats a kind's frames."""

    momentum_decay: float = 0.8
    second_moment_decay: float = 0.95
    rate_factor: float = 1.0  # multiplies the default learning rate
    # Where rows have roles, each has its own second moment, and may turn inside its block.
    is_ordered: bool = False
    first_row_rate: float = 1.0  # as a share of the other rows' rate
    is_averaged: bool = False  # a run ends on the average of its frames


class ShardedDictionary(nnx.Module):
    """A dictionary whose blocks are spread over the mesh. It takes tokens that are already centred and scaled.

    A subclass gives the model, in `ranking`, `encode` and `reconstruct`. It also says how its own parameters learn,
    restart and are exported, so no other code knows their names. Every kind decodes with orthonormal `frames`.

    Args:
        sizes: G, b, d and k, and the traits of the kind.
        operations: The mesh, and the kernels to run on it.
        options: The `model` section of the config, for settings that are particular to a kind.
        rngs: Draws the first frames.
    """

    frame_updates: ClassVar[FrameUpdates] = FrameUpdates()
    shared_parameters: ClassVar[tuple[str, ...]] = ()  # every other parameter has a row for each block

    def __init__(self, sizes: Sizes, operations: Operations, options: Mapping[str, Any], *, rngs: nnx.Rngs):
        self.sizes = sizes
        self.operations = operations
        rows = jax.random.normal(rngs.params(), sizes.frames_shape)
        self.frames = nnx.Param(geometry.span_on_mesh(rows, operations.mesh))

    # The model.

    def ranking(self) -> Ranking:
        """Returns the terms of each block's score. A token uses the blocks whose scores are highest."""
        raise NotImplementedError

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        """Returns each token's active blocks and their codes, in float32."""
        raise NotImplementedError

    def decode(self, codes: Codes) -> Float[Array, "B d"]:
        """Returns the sum of D_g^T z_g over each token's active blocks."""
        return self.operations.combine(self.frames[...], codes)

    @property
    def slots(self) -> int:
        """The most blocks that a token can use."""
        return self.sizes.k

    def is_active(self, scores: Float[Array, "B slots"]) -> Bool[Array, "B slots"]:
        """Returns which of a token's best blocks are active. A rectified block needs a score above zero."""
        if self.ranking().is_rectified:
            return scores > 0
        return jnp.ones(scores.shape, bool)

    def select_and_project(self, x: Float[Array, "B d"]) -> tuple[Selection, Float[Array, "B slots b"]]:
        """Returns each token's best blocks, and the values of the ranking's rows for them, with its bias."""
        blocks, scores, values = self.operations.best_blocks_exactly(x, self.ranking(), self.slots)
        return Selection(blocks, scores, self.is_active(scores)), values

    # Training.

    def __call__(
        self, x: Float[Array, "B d"], kept: Bool[Array, " B"], growth: Growth = FULLY_GROWN
    ) -> tuple[Float[Array, "B d"], Selection]:
        """Returns `decode(encode(x))` by the fast kernels, and the selection. Only `kept` tokens get active blocks."""
        selection = self.select_for_training(x, kept, growth)
        return self.reconstruct(x, growth.limit(selection), growth), selection

    @property
    def grows(self) -> bool:
        """Whether `train.growth_share` applies to this kind."""
        return True

    def select_for_training(self, x: Float[Array, "B d"], kept: Bool[Array, " B"], growth: Growth) -> Selection:
        """Returns the blocks that a training step uses."""
        blocks, scores = self.operations.best_blocks(x, growth.weaken_later_rows(self.ranking()), self.slots)
        return Selection(blocks, scores, self.is_active(scores) & kept[:, None])

    def reconstruct(self, x: Float[Array, "B d"], selection: Selection, growth: Growth) -> Float[Array, "B d"]:
        """Encodes and decodes with the selected blocks, in one operation whose gradient is fused."""
        raise NotImplementedError

    def loss(self, residuals: Float[Array, "B d"], growth: Growth) -> Float[Array, ""]:
        """Returns what training minimises. The residual of a masked token is zeros."""
        return (residuals**2).sum()

    def fit_to_sample(self, x: Float[Array, "N d"]) -> None:
        """Sets any parameters that come from the first batches, before the first step. Masked tokens are zeros."""

    def learning_rates(self, rate: Float[Array, ""]) -> Arrays:
        """Returns the rate of each parameter that learns by its gradient, given that of the frames."""
        return {"frames": rate}

    def before_update(self, gradients: Arrays, selection: Selection, kept: Bool[Array, " B"]) -> Arrays:
        """Returns the gradients for the optimiser. It may also change parameters that follow a rule of their own."""
        return gradients

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        """Returns the parameters of blocks that restart with these frames. They should win some tokens at once."""
        return {"frames": frames}

    def angle_per_step(self, rate: Float[Array, ""]) -> Float[Array, ""]:
        """Returns the angle by which a step at this rate turns a frame. Scalar parameters move by a share of it."""
        return rate * self.sizes.width**0.5

    @property
    def parameters(self) -> Arrays:
        """The parameters, by name."""
        return nnx.to_pure_dict(nnx.state(self))

    @property
    def partition_specs(self) -> dict[str, PartitionSpec]:
        """How each parameter lies on the mesh."""
        return {name: REPLICATED if name in self.shared_parameters else BY_BLOCK for name in self.parameters}

    # Files.

    def exported_terms(self) -> Arrays:
        """Returns the arrays with a row for each block that a dictionary's file holds: see `docs/formats.md`."""
        raise NotImplementedError

    def exported_offset(self) -> Float[Array, " d"]:
        """Returns what `decode` adds to every token. A dictionary's file holds it as part of the mean."""
        return jnp.zeros(self.sizes.width)

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        """Returns the parameters that give these exported terms. Both are NumPy arrays.

        If the terms have an `offset`, it is the file's mean, seen from the centre that the tokens will have.
        """
        raise NotImplementedError
