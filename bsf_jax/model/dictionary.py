"""What every dictionary on the devices has in common: it encodes by its kind's rule, and decodes with its frames."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from bsf_jax.codes import Codes
from bsf_jax.devices.mesh import BY_BLOCK, REPLICATED
from bsf_jax.kernels.choice import Sizes
from bsf_jax.model import geometry
from bsf_jax.model.operations import Operations
from bsf_jax.model.selection import FULLY_GROWN, Growth, Ranking, Selection

Arrays = dict[str, Any]  # a dictionary's parameters, their gradients or its exported terms, by name


class ShardedDictionary(nnx.Module):
    """A dictionary whose blocks are spread over the mesh. It takes tokens that are already centred and scaled.

    Every dictionary decodes with orthonormal `frames`, and may add an `offset`. A subclass holds the encoder's
    parameters, and says how they restart and are exported.

    Args:
        sizes: G, b, d and k, and the kind.
        operations: The mesh, and the kernels to run on it.
        config: The settings of training. None of them changes how an exported dictionary encodes.
        rngs: Draws the first frames.
    """

    untrained_parameters: ClassVar[tuple[str, ...]] = ()  # they move in `before_update`, and not by their gradient

    def __init__(self, sizes: Sizes, operations: Operations, config: ConfigDict, *, rngs: nnx.Rngs):
        self.sizes = sizes
        self.operations = operations
        rows = jax.random.normal(rngs.params(), sizes.frames_shape)
        self.frames = nnx.Param(geometry.span_on_mesh(rows, operations.mesh))
        has_offset = config.model.offset or not sizes.kind.is_tied
        self.offset = nnx.Param(jnp.zeros(sizes.width)) if has_offset else None

    # The model.

    def ranking(self) -> Ranking:
        """Returns the encoder's terms, with the rule that ranks its codes."""
        raise NotImplementedError

    @property
    def slots(self) -> int:
        """The most blocks that a token can use."""
        return self.sizes.k

    def encoder_input(self, x: Float[Array, "B d"]) -> Float[Array, "B d"]:
        """Returns the tokens as the ranking's rows see them."""
        return x

    def coordinates(self, x: Float[Array, "B d"], blocks: Int[Array, "B n"]) -> Float[Array, "B n b"]:
        """Returns each token's code in each of these blocks, in float32. It has a gradient."""
        ranking = self.ranking()
        values = self.operations.project(ranking.rows, blocks, self.encoder_input(x))
        return ranking.gain[blocks, None] * (values if ranking.bias is None else values + ranking.bias[blocks])

    def encode(self, x: Float[Array, "B d"]) -> Codes:
        """Returns each token's active blocks and their codes.

        The kernels may round to 16 bits. So they only make a shortlist, which is then ranked in float32.
        """
        ranking = self.ranking()
        length = min(shortlist_length(self.slots), self.sizes.num_blocks)
        shortlist, _ = self.operations.best_blocks(self.encoder_input(x), ranking, length)
        shortlist = jnp.sort(shortlist)  # so that ties go to the lower id
        coordinates = self.coordinates(x, shortlist)
        energies = ranking.energies(coordinates, shortlist)
        best = jnp.arange(len(x))[:, None], jnp.argsort(energies, descending=True, stable=True)[:, : self.slots]
        blocks = jnp.where(ranking.is_active(energies[best]), shortlist[best], -1)
        threshold = None if ranking.log_threshold is None else jnp.exp(ranking.log_threshold)
        return ranking.rule.codes(blocks, coordinates[best], threshold)

    def decode(self, codes: Codes) -> Float[Array, "B d"]:
        """Returns the sum of D_g^T z_g over each token's active blocks, plus any offset. It has a gradient."""
        return self._with_offset(self.operations.combine(self.frames[...], codes))

    # Training.

    def __call__(
        self, x: Float[Array, "B d"], mask: Bool[Array, " B"], growth: Growth = FULLY_GROWN, emphasis_power: float = 0
    ) -> tuple[Float[Array, "B d"], Selection]:
        """Returns `decode(encode(x))` by the fast kernels, and the selection. Masked tokens get no active blocks.

        With `emphasis_power`, the gradient that a slot gives to its block's rows after the first is multiplied by that
        power of the block's score over the token's norm.
        """
        x = self.encoder_input(x)
        selection = self.select_for_training(x, mask, self.ranking()._replace(later_rows=growth.later_rows))
        emphasis = None
        if emphasis_power and self.sizes.block_size > 1:
            squared_ratios = selection.energies / jnp.maximum((x**2).sum(-1, keepdims=True), 1e-30)
            emphasis = squared_ratios ** (emphasis_power / 2)
        return self._with_offset(self.add_up(x, growth.limit(selection), emphasis)), selection

    def select_for_training(self, x: Float[Array, "B d"], mask: Bool[Array, " B"], ranking: Ranking) -> Selection:
        """Returns the blocks that a training step uses."""
        blocks, energies = self.operations.best_blocks(x, ranking, self.slots)
        return Selection(blocks, energies, ranking.is_active(energies) & mask[:, None])

    def add_up(
        self, x: Float[Array, "B d"], selection: Selection, emphasis: Float[Array, "B slots"] | None
    ) -> Float[Array, "B d"]:
        """Encodes and decodes with the selected blocks, in one operation whose gradient is fused. It adds no offset."""
        raise NotImplementedError

    def before_update(self, gradients: Arrays, selection: Selection, mask: Bool[Array, " B"]) -> Arrays:
        """Returns the gradients for the optimiser. It may also change parameters that follow a rule of their own."""
        return gradients

    def restarted_values(self, frames: Float[Array, "G b d"]) -> Arrays:
        """Returns the parameters of blocks that restart with these frames. They should win some tokens at once."""
        raise NotImplementedError

    @property
    def parameters(self) -> Arrays:
        """The parameters, by name."""
        return nnx.to_pure_dict(nnx.state(self))

    @property
    def partition_specs(self) -> dict[str, PartitionSpec]:
        """How each parameter lies on the mesh. All but the offset have a row for each block."""
        return {name: REPLICATED if name == "offset" else BY_BLOCK for name in self.parameters}

    def _with_offset(self, total: Float[Array, "B d"]) -> Float[Array, "B d"]:
        return total if self.offset is None else total + self.offset[...]

    # Files.

    def exported_terms(self) -> Arrays:
        """Returns the arrays with a row for each block, under the names that `docs/formats.md` gives them."""
        raise NotImplementedError

    @classmethod
    def parameters_from(cls, terms: Arrays) -> Arrays:
        """Returns the parameters that give these exported terms, apart from the offset. Both are NumPy arrays."""
        raise NotImplementedError


def shortlist_length(count: int) -> int:
    """Returns how many blocks to shortlist in 16 bits, so that the best `count` in float32 are among them."""
    return count + 3 + count // 8
