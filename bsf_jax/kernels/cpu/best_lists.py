"""Each token's best blocks so far, as a list of integers in rising order.

An entry holds an energy's bits above its block's id, so the entries sort as the blocks rank: NaN above inf, and the
lower id first in a tie. A list has k entries, and then one that nothing beats.
"""

import numpy as np
from jaxtyping import Int

from bsf_jax.kernels.cpu.calls import inside_kernels

WITHOUT_SIGN = 2**31 - 1  # a NaN may carry one


@inside_kernels
def empty_lists(tokens: int, k: int) -> Int[np.ndarray, "n k+1"]:
    """Returns lists whose entries every block beats."""
    lists = np.full((tokens, k + 1), -1, np.int64)
    for token in range(tokens):
        lists[token, k] = np.iinfo(np.int64).max
    return lists


@inside_kernels
def insert(lists: Int[np.ndarray, "n k+1"], token: int, block: int, bits: int) -> int:
    """Puts a block into a token's list, which loses its lowest. Returns the bits that the next block must exceed."""
    entry = (bits & WITHOUT_SIGN) << 32 | (WITHOUT_SIGN - block)
    below = lists[token, 0]  # if it were read in the loop, LLVM would use masked stores, which are slow
    for place in range(lists.shape[1] - 1):
        above = lists[token, place + 1]
        lists[token, place] = max(below, min(above, entry))
        below = above
    return lists[token, 0] >> 32


@inside_kernels
def read_lists(lists: Int[np.ndarray, "n k+1"], blocks: Int[np.ndarray, "n k"], bits: Int[np.ndarray, "n k"]) -> None:
    """Fills in each token's blocks and the bits of their energies, best first."""
    k = blocks.shape[1]
    for token in range(len(lists)):
        for slot in range(k):
            entry = lists[token, k - 1 - slot]
            blocks[token, slot] = WITHOUT_SIGN - (entry & WITHOUT_SIGN)
            bits[token, slot] = entry >> 32
