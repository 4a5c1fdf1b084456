"""The tokens that a block fires on."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True)
class BlockTokens:
    """How often a block is active, and the tokens on which it is strongest."""

    block: int
    frequency: float  # the share of tokens for which the block is active
    tokens: list[str]


class MainTokens(NamedTuple):
    """The tokens that matter most to a block, best first."""

    ids: Int[np.ndarray, " count"]
    uses: Int[np.ndarray, " count"]
    strengths: Float[np.ndarray, " count"]  # the block's mean norm on those uses


def main_tokens(token_ids: Int[np.ndarray, " n"], norms: Float[np.ndarray, " n"], count: int) -> MainTokens:
    """Ranks the tokens of a block's uses by their summed norms to the fourth power, so that strong uses count most.

    >>> main_tokens(np.array([5, 5, 5, 8]), np.array([1.0, 1.0, 1.0, 2.0]), count=2).ids.tolist()
    [8, 5]
    """
    ids, token_of_use, uses = np.unique(token_ids, return_inverse=True, return_counts=True)
    best = np.argsort(-np.bincount(token_of_use, norms.astype(float) ** 4))[:count]
    return MainTokens(ids[best], uses[best], np.bincount(token_of_use, norms)[best] / uses[best])


def top_tokens(
    blocks: Int[np.ndarray, "N k"],
    norms: Float[np.ndarray, "N k"],
    token_ids: Int[np.ndarray, " N"],
    vocabulary: Sequence[str],
    block: int,
    count: int = 8,
) -> BlockTokens:
    """Returns the distinct tokens on which a block is strongest, strongest first.

    Args:
        blocks: Each token's active blocks, as in `Codes.blocks`.
        norms: The lengths of their codes, as in `Codes.norms`.
        token_ids: Each token's place in `vocabulary`.
        vocabulary: The text of each token id.
        block: The block to look at.
        count: The most tokens to return.

    >>> blocks = np.array([[7], [7], [3], [7]])
    >>> norms = np.array([[1.0], [5.0], [9.0], [2.0]])
    >>> top_tokens(blocks, norms, np.array([0, 1, 2, 1]), ["cat", "dog", "owl"], block=7)
    BlockTokens(block=7, frequency=0.75, tokens=['dog', 'cat'])
    """
    rows, slots = np.nonzero(blocks == block)
    strongest_first = rows[np.argsort(-norms[rows, slots], kind="stable")]
    distinct = list(dict.fromkeys(token_ids[strongest_first].tolist()))
    return BlockTokens(int(block), len(rows) / len(blocks), [vocabulary[token] for token in distinct[:count]])
