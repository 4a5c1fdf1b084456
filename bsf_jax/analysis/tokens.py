"""The tokens that a block fires on."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True)
class BlockTokens:
    block: int
    frequency: float  # the share of tokens for which the block is active
    tokens: list[str]


def top_tokens(
    blocks: Int[np.ndarray, "N k"],
    norms: Float[np.ndarray, "N k"],
    token_ids: Int[np.ndarray, " N"],
    vocabulary: Sequence[str],
    block: int,
    count: int = 8,
) -> BlockTokens:
    """The distinct tokens on which a block's code is longest."""
    rows, slots = np.nonzero(blocks == block)
    strongest_first = token_ids[rows[np.argsort(-norms[rows, slots], kind="stable")]]
    distinct = list(dict.fromkeys(strongest_first.tolist()))[:count]
    return BlockTokens(int(block), len(rows) / len(blocks), [vocabulary[token] for token in distinct])
