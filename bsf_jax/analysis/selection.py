"""Chooses each token's blocks from their scores, in NumPy. Only the blocks that pass a cheap test are sorted.

Both functions return the blocks best first, with ties to the lower id, and -1 in any slots that are left.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bsf_jax.analysis.threads import in_parts

if TYPE_CHECKING:
    from jaxtyping import Float, Float32, Int

_GROUPS_PER_SLOT = 4
_SCORE_BITS = 31  # of a float32 that is not negative


def top_k(scores: Float32[np.ndarray, "G N"], k: int, keeps_zeros: bool) -> Int[np.ndarray, "N k"]:
    """Returns each token's k best blocks, among those that score above zero.

    With `keeps_zeros`, no score is negative, and blocks that score zero may be chosen too.
    """
    num_blocks, count = scores.shape
    groups = min(num_blocks, _GROUPS_PER_SLOT * k)
    per_group = num_blocks // groups
    grouped = scores[: groups * per_group].reshape(groups, per_group, count)
    maxima = np.concatenate(in_parts(lambda part: grouped[part].max(1), groups, per_group * count))
    bound = np.partition(maxima, -k, axis=0)[-k]  # k groups reach it, so at least k blocks do
    cut = np.maximum(np.nextafter(bound, np.float32(-np.inf)), 0)
    places = _places_above(scores, cut)
    if keeps_zeros:  # of the many that tie at zero, only the first can be chosen
        places = np.append(places, np.flatnonzero((scores[:k] == 0) & (bound == 0)))
    return _best_first(scores, places, k)


def above(
    scores: Float32[np.ndarray, "G N"], cuts: Float[np.ndarray, " G"], k: int | None
) -> Int[np.ndarray, "N slots"]:
    """Returns the blocks that score above their cuts, which are not negative: all of them, or the best k."""
    return _best_first(scores, _places_above(scores, cuts[:, None]), k)


def _places_above(scores: Float32[np.ndarray, "G N"], cuts: Float[np.ndarray, "..."]) -> Int[np.ndarray, " n"]:
    """Returns the flat indices of the scores that are above their cuts."""
    cuts = np.broadcast_to(cuts, scores.shape)

    def find(part: slice) -> Int[np.ndarray, " n"]:
        return np.flatnonzero(scores[part] > cuts[part]) + part.start * scores.shape[1]

    return np.concatenate(in_parts(find, *scores.shape))


def _best_first(
    scores: Float32[np.ndarray, "G N"], places: Int[np.ndarray, " n"], slots: int | None
) -> Int[np.ndarray, "N slots"]:
    num_blocks, count = scores.shape
    blocks, tokens = np.divmod(places, max(1, count))
    # One sort of integers orders by token, by falling score and by id. Floats of one sign have the order of their bits.
    falling = 2**_SCORE_BITS - 1 - scores.take(places).view(np.int32)
    id_bits = num_blocks.bit_length()
    keys = np.sort((tokens << _SCORE_BITS | falling) << id_bits | blocks)

    edges = np.searchsorted(keys, np.arange(count + 1) << (_SCORE_BITS + id_bits))
    ranks = edges[:-1, None] + np.arange(slots or np.diff(edges).max(initial=1))
    is_filled = ranks < edges[1:, None]
    chosen = np.full(ranks.shape, -1, np.int32)
    chosen[is_filled] = keys[ranks[is_filled]] & (2**id_bits - 1)
    return chosen
