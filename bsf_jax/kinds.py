"""The kinds of dictionary. Four choices tell them apart."""

from typing import NamedTuple


class Kind(NamedTuple):
    is_tied: bool = False  # the frames encode as well as decode
    is_rectified: bool = False  # codes are single numbers, never below zero
    is_thresholded: bool = False  # a block is active above its own threshold, and not by being among the top k
    is_shrunk: bool = False  # an active block's code is shortened by its threshold


KINDS = {
    "grassmannian": Kind(is_tied=True),
    "vanilla": Kind(),
    "group_lasso": Kind(is_thresholded=True),
    "soft_group_lasso": Kind(is_thresholded=True, is_shrunk=True),
    "sae": Kind(is_rectified=True),
    "jumprelu_sae": Kind(is_rectified=True, is_thresholded=True),
}
