"""The values that describe which blocks a token uses: how blocks are ranked, and which ones won."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.kinds import Rule


class Ranking(NamedTuple):
    """Ranks blocks by energy. A block's energy is the square of its score, or of its score over its threshold.

    Block g has the code gain_g * (rows_g x + bias_g) for a token x, and the rule scores that code.
    """

    rule: Rule
    rows: Float[Array, "G b d"]
    gain: Float[Array, " G"]
    bias: Float[Array, "G b"] | None = None
    log_threshold: Float[Array, " G"] | None = None
    later_rows: Float[Array, ""] | float = 1.0  # the weight in a score of the rows after the first: see `Growth`

    def energies(self, codes: Float[Array, "B n b"], blocks: Int[Array, "#B n"]) -> Float[Array, "B n"]:
        """Returns the energies of these blocks' codes. This plain form serves every rule."""
        scores = self.rule.scores(codes * self._row_weights)
        return (scores if self.log_threshold is None else scores * jnp.exp(-self.log_threshold[blocks])) ** 2

    def is_active(self, energies: Float[Array, "B slots"]) -> Bool[Array, "B slots"]:
        """Applies the rule's cut to a token's best blocks, which come highest first."""
        if self.rule.cut == "threshold":
            return energies > 1
        return ~(jnp.sqrt(energies) <= self.rule.floor)  # a NaN stays active, so that the loss shows it

    @property
    def has_kernel(self) -> bool:
        """Whether the kernels know the rule. They take the norm of a code's first rows, perhaps after a ReLU."""
        rule = self.rule
        known = Rule(rows=rule.rows, floor=rule.floor, cut=rule.cut, shrinkage=rule.shrinkage)
        return type(rule) is Rule and rule == known and rule.floor in (0, -math.inf)

    @property
    def kernel_weights(self) -> Float[Array, "G r"]:
        """The weights with which the kernels' energy, |weights_g * (rows_g x + bias_g)[:r]|^2, is this ranking's."""
        scale = self.gain if self.log_threshold is None else self.gain * jnp.exp(-self.log_threshold)
        return scale[:, None] * self._row_weights[: self.rule.rows]

    @property
    def _row_weights(self) -> Float[Array, " b"]:
        return jnp.where(jnp.arange(self.rows.shape[1]) == 0, 1, self.later_rows)


class Selection(NamedTuple):
    """Each token's best blocks, highest energy first. Shapes are static, so some of them may be inactive."""

    blocks: Int[Array, "B slots"]
    energies: Float[Array, "B slots"]  # they have no gradient
    is_active: Bool[Array, "B slots"]

    @property
    def active_blocks(self) -> Int[Array, "B slots"]:
        """The blocks, with -1 in place of each inactive one."""
        return jnp.where(self.is_active, self.blocks, -1)


class Growth(NamedTuple):
    """How much of the dictionary takes part in a step. The defaults are all of it."""

    later_rows: Float[Array, ""] | float = 1.0  # the weight, in a block's score, of its rows after the first
    slots: Int[Array, ""] | int = 2**30  # how many of a token's best blocks are added up

    def limit(self, selection: Selection) -> Selection:
        """Returns the selection with only its first slots active."""
        is_added = jnp.arange(selection.blocks.shape[1]) < self.slots
        return selection._replace(is_active=selection.is_active & is_added)


FULLY_GROWN = Growth()
