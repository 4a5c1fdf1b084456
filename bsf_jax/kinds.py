"""The kinds of dictionary, and the rule by which each one chooses a token's blocks.

`Rule` is the whole statement. NumPy and PyTorch run it as it stands. Training follows it with faster kernels.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bsf_jax.codes import Codes
from bsf_jax.libraries import lengths, library_of, top_k

if TYPE_CHECKING:
    from jaxtyping import Float, Int


class Rule(NamedTuple):
    """How blocks are scored and cut. For a normalised token x, block g has the code z = gain_g * E_g x + bias_g.

    Attributes:
        rows: How many of a block's first rows count in its score. None means all of them.
        floor: A coordinate below this counts as this. A floor of 0 is a ReLU. An active block scores above the floor.
        cut: `top_k` keeps a token's k best blocks. `threshold` keeps each block that scores above its own threshold.
        shrinkage: An active block's code is shortened by this share of its threshold.
    """

    rows: int | None = None
    floor: float = -math.inf
    cut: Literal["top_k", "threshold"] = "top_k"
    shrinkage: float = 0.0

    def scores(self, z: Float[Any, "... b"]) -> Float[Any, "..."]:
        """Returns the score of each block, given its code."""
        z = z[..., : self.rows]
        if self.floor > -math.inf:
            z = z.clip(min=self.floor)
        return lengths(z)

    def choose(self, z: Float[Any, "N G b"], k: int | None, threshold: Float[Any, " G"]) -> Int[Any, "N slots"]:
        """Returns each token's active blocks, given the codes of all blocks. An empty slot holds -1."""
        scores = self.scores(z)
        if self.cut == "top_k":
            assert k is not None
            return top_k(scores, k, above=self.floor)
        scores = scores * (scores > threshold)
        most_active = max([1, *(scores != 0).sum(1).tolist()])
        return top_k(scores, most_active, above=0)

    def codes(self, blocks: Int[Any, "N slots"], z: Float[Any, "N slots b"], threshold: Float[Any, " G"]) -> Codes:
        """Returns what `encode` does, given the chosen blocks and their codes z."""
        xp = library_of(z)
        is_active = blocks >= 0
        if self.shrinkage:
            share_lost = self.shrinkage * threshold[blocks] / xp.where(is_active, lengths(z), 1)
            z = z * (1 - share_lost)[..., None]
        return Codes(blocks, xp.where(is_active[..., None], z, 0)).strongest_first()

    @property
    def is_sae(self) -> bool:
        """Whether the whole code passes through a ReLU, as in an SAE. Such a code is one number."""
        return self.rows is None and self.floor == 0


class Kind(NamedTuple):
    """A kind of dictionary, as `model.kind` and a dictionary's file name it."""

    summary: str  # for `bsf train --help`
    rule: Rule
    is_tied: bool = False  # the frames encode as well as decode, so there is no encoder and no bias
    is_trainable: bool = True  # the others can only be imported


KINDS = {
    "grassmannian": Kind("orthonormal frames that both encode and decode", Rule(), is_tied=True),
    "anchored": Kind("a Grassmannian BSF that chooses blocks by their first row", Rule(rows=1, floor=0), is_tied=True),
    "vanilla": Kind("a free encoder", Rule()),
    "group_lasso": Kind("a free encoder, and a learnt threshold for each block", Rule(cut="threshold")),
    "soft_group_lasso": Kind(
        "a group lasso whose thresholds shorten the codes", Rule(cut="threshold", shrinkage=1), is_trainable=False
    ),
    "batch_topk": Kind("a free encoder whose blocks compete across the batch", Rule(cut="threshold")),
    "sae": Kind("a TopK SAE", Rule(floor=0)),
    "jumprelu_sae": Kind("an SAE with a learnt threshold for each latent", Rule(floor=0, cut="threshold")),
}
