"""The kinds of dictionary, and the traits that say how each one encodes.

NumPy, PyTorch, the file format and the export to SAELens all follow these traits, and never a kind's name.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    """How a kind of dictionary encodes. With no trait set, a free encoder keeps the k codes of largest norm."""

    summary: str  # for `bsf train --help`
    is_trainable: bool = True  # the others can only be imported
    is_tied: bool = False  # the frames encode as well as decode
    is_anchored: bool = False  # a block is ranked by its first coordinate alone, and needs that to be positive
    is_rectified: bool = False  # it is an SAE: a code is one number, and never below zero
    is_thresholded: bool = False  # a block is active above its own threshold, and not by being among the top k
    is_shrunk: bool = False  # an active block's code is shortened by its threshold


KINDS = {
    "grassmannian": Kind("orthonormal frames that both encode and decode", is_tied=True),
    "anchored": Kind("the same, with blocks chosen by their first row", is_tied=True, is_anchored=True),
    "vanilla": Kind("a free encoder"),
    "group_lasso": Kind("a free encoder, and a learnt threshold for each block", is_thresholded=True),
    "soft_group_lasso": Kind(
        "a group lasso whose thresholds shorten the codes", is_trainable=False, is_thresholded=True, is_shrunk=True
    ),
    "batch_topk": Kind("a free encoder whose blocks compete across the batch", is_thresholded=True),
    "sae": Kind("a TopK SAE", is_rectified=True),
    "jumprelu_sae": Kind("an SAE with a learnt threshold for each latent", is_rectified=True, is_thresholded=True),
}
