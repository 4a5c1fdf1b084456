"""The values that describe which blocks a token uses: how blocks are ranked, and which ones won."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Ranking(NamedTuple):
    """Gives block g the score |weights_g * (rows_g x + bias_g)|^2, for a token x.

    Only a block's first r rows count, where r is the number of its weights. If `is_rectified`, a row whose value is
    negative counts as zero.
    """

    rows: Float[Array, "G b d"]
    weights: Float[Array, "G r"]
    bias: Float[Array, "G b"] | None = None
    is_rectified: bool = False


class Codes(NamedTuple):
    """Each token's active blocks, and its coordinates inside them. An empty slot has the block -1, and zeros."""

    blocks: Int[Array, "B slots"]
    coordinates: Float[Array, "B slots b"]


class Selection(NamedTuple):
    """Each token's best blocks, highest score first. Shapes are static, so some of them may be inactive."""

    blocks: Int[Array, "B slots"]
    scores: Float[Array, "B slots"]
    is_active: Bool[Array, "B slots"]

    @property
    def active_blocks(self) -> Int[Array, "B slots"]:
        """The blocks, with -1 in place of each inactive one."""
        return jnp.where(self.is_active, self.blocks, -1)

    def only(self, mask: Bool[Array, "#B #slots"]) -> "Selection":
        """Returns the same selection, with the slots outside the mask made inactive."""
        return self._replace(is_active=self.is_active & mask)

    def codes(self, coordinates: Float[Array, "B slots b"]) -> Codes:
        """Returns the codes of the active blocks, given the coordinates of every slot."""
        return Codes(self.active_blocks, jnp.where(self.is_active[..., None], coordinates, 0))


class Growth(NamedTuple):
    """How far a run has come, and how much of the dictionary takes part by now. The defaults are a finished run's."""

    later_rows: Float[Array, ""] | float = 1.0  # the weight, in a block's score, of its rows after the first
    slots: Int[Array, ""] | int = 2**30  # how many of a token's best blocks are added up
    run_left: Float[Array, ""] | float = 0.0  # the share of the run that is still to come

    def weaken_later_rows(self, ranking: Ranking) -> Ranking:
        """Returns the ranking with less weight on each block's rows after the first."""
        is_first = jnp.arange(ranking.weights.shape[1]) == 0
        return ranking._replace(weights=ranking.weights * jnp.where(is_first, 1, self.later_rows))

    def limit(self, selection: Selection) -> Selection:
        """Returns the selection with only its first slots active."""
        return selection.only(jnp.arange(selection.blocks.shape[1]) < self.slots)


FULLY_GROWN = Growth()
