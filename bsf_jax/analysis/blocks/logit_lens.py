"""The logit lens: the tokens that a direction in the model promotes and suppresses.

It shows only the direct path to the output, as if every later layer were skipped. It therefore says most about late
layers, and little about early ones.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.errors import BsfError

_LOGITS_AT_ONCE = 2**24  # 64 MiB, however many directions there are


class TopLogits(NamedTuple):
    """For each direction, the token ids whose logits it changes most, with the largest change first.

    A change is measured from the mean over the vocabulary, since a change to all logits alters no probability.
    """

    promoted: Int[np.ndarray, "n count"]
    promoted_logits: Float[np.ndarray, "n count"]
    suppressed: Int[np.ndarray, "n count"]
    suppressed_logits: Float[np.ndarray, "n count"]


def logit_lens(
    unembedding: Float[np.ndarray, "V d"], directions: Float[np.ndarray, "n d"], count: int = 10
) -> TopLogits:
    """Returns the tokens that each direction promotes and suppresses most.

    For many directions inside one block, it is cheaper to pass `unembedding @ frame.T` and their b coordinates.

    Args:
        unembedding: What `LanguageModel.unembedding` returns. Some models pad it with rows that are no token of
            their tokenizer, so cut it to the length of the vocabulary.
        directions: Vectors that are added to the residual stream.
        count: How many tokens to return at each end.

    >>> unembedding = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]])
    >>> top = logit_lens(unembedding, np.array([[2.0, 1.0]]), count=1)
    >>> top.promoted.tolist(), top.suppressed.tolist(), top.suppressed_logits.tolist()
    ([[0]], [[2]], [[-3.0]])
    """
    vocabulary_size, width = unembedding.shape
    directions = np.asarray(directions, np.float32)
    if directions.ndim != 2 or directions.shape[1] != width:
        raise BsfError(f"directions must have shape [n, {width}], not {directions.shape}.")
    if count < 1:
        raise BsfError(f"count must be at least 1, not {count}.")
    shape = (len(directions), min(count, vocabulary_size))
    top = TopLogits(*(np.empty(shape, dtype) for dtype in (np.int32, np.float32, np.int32, np.float32)))

    step = max(1, _LOGITS_AT_ONCE // vocabulary_size)
    for start in range(0, len(directions), step):
        chunk = directions[start : start + step] @ unembedding.T
        chunk -= chunk.mean(1, keepdims=True)
        for row, logits in enumerate(chunk, start):
            top.promoted[row] = _largest(logits, shape[1])
            top.suppressed[row] = _largest(-logits, shape[1])
            top.promoted_logits[row] = logits[top.promoted[row]]
            top.suppressed_logits[row] = logits[top.suppressed[row]]
    return top


def _largest(values: Float[np.ndarray, " V"], count: int) -> Int[np.ndarray, " count"]:
    """Returns the places of the largest values, in order. Partitioning values is far quicker than `argpartition`."""
    bound = np.partition(values, -count)[-count]
    candidates = np.flatnonzero(values >= bound)
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]
