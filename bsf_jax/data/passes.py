"""Windows of tokens, packed into forward passes of a few fixed shapes."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from bsf_jax.formats.windows import edges_of, ranges

_SHORTEST_PADDED_WINDOW = 16


class Pass(NamedTuple):
    token_ids: Int[np.ndarray, "n T"]  # each window opens with BOS, and is padded on the right
    mask: Bool[np.ndarray, "n T"]
    slots: tuple[np.ndarray, np.ndarray]  # where the text's tokens lie
    rows: Int[np.ndarray, " N"]  # which of the text's tokens they are


def forward_passes(
    token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"], bos: int, context_length: int, most: int = 2**14
) -> Iterator[Pass]:
    """Groups windows of like length, so that short ones cost little padding. A device gets at `most` so many tokens."""
    edges = edges_of(lengths)
    tokens_per_device = min(most, 1024) if jax.default_backend() == "cpu" else most
    powers_of_two = 2 ** np.ceil(np.log2(lengths + 1)).astype(int)
    padded_lengths = np.minimum(np.maximum(powers_of_two, _SHORTEST_PADDED_WINDOW), context_length)
    for length in np.unique(padded_lengths):
        alike = np.flatnonzero(padded_lengths == length)
        count = max(1, tokens_per_device // length) * jax.local_device_count()
        for members in np.split(alike, range(count, len(alike), count)):
            rows = ranges(edges[members], edges[members + 1])
            slots = np.repeat(np.arange(len(members)), lengths[members]), ranges(0 * members, lengths[members]) + 1
            padded, mask = np.full((count, length), bos, np.int32), np.zeros((count, length), bool)
            padded[slots], mask[slots], mask[:, 0] = token_ids[rows], True, True
            yield Pass(padded, mask, slots, rows)
