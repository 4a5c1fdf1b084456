"""The characters of the text that each token stands for.

The tokens of a document, joined, give its text. White space goes with the token after it. A character that is split
among several tokens goes with the last of them, so the others spell nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from bsf_jax.formats.alignment import find_token_lengths
from bsf_jax.formats.documents import StoredDocument
from bsf_jax.formats.windows import edges_of


@dataclasses.dataclass(frozen=True, eq=False)
class Spelling:
    """The text of some tokens. Row i is spelled `pieces[ids[i]]`."""

    pieces: Sequence[str]
    ids: Int[np.ndarray, " N"]

    @classmethod
    def of(
        cls, documents: Iterable[tuple[StoredDocument, Int[np.ndarray, " tokens"]]], vocabulary: Sequence[str]
    ) -> Self:
        """Spells documents, one after another. Each comes with the ids of its tokens, or of its first tokens."""
        numbers: dict[str, int] = {}
        ids = [np.empty(0, np.int32)]
        for (document, lengths), token_ids in documents:
            if not document.text:  # an image
                pieces = [vocabulary[token] for token in token_ids.tolist()]
            else:
                if lengths is None:
                    lengths = find_token_lengths(document.text, token_ids.tolist(), vocabulary)
                spans = itertools.pairwise(edges_of(lengths[: len(token_ids)]).tolist())
                pieces = [document.text[start:stop] for start, stop in spans]
            ids.append(np.array([numbers.setdefault(piece, len(numbers)) for piece in pieces], np.int32))
        return cls(list(numbers), np.concatenate(ids))

    def at(self, rows: Int[np.ndarray, " n"] | slice) -> list[str]:
        """Returns the spellings of some rows."""
        return self._as_array[self.ids[rows]].tolist()

    @functools.cached_property
    def labels(self) -> "Spelling":
        """For tokens that are shown alone: one that spells nothing gets the spelling of the token that completes it."""
        empty = np.flatnonzero((self._as_array == "")[self.ids])
        # Each run of empty rows ends just before the row that completes it.
        lasts = empty[np.diff(empty, append=-1) != 1]
        completing = (lasts[np.searchsorted(lasts, empty)] + 1).clip(max=len(self.ids) - 1)
        ids = self.ids.copy()
        ids[empty] = self.ids[completing]
        return Spelling(self.pieces, ids)

    @functools.cached_property
    def _as_array(self) -> np.ndarray:
        return np.array(self.pieces, object)


def lengths_from_offsets(offsets: Sequence[tuple[int, int]], first: int, characters: int) -> Int[np.ndarray, " tokens"]:
    """Returns how many characters each token spells, from a tokenizer's offsets. They spell those from `first` on."""
    flat = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets))
    starts, stops = flat.reshape(-1, 2).T - first
    ends = np.minimum(stops, np.append(starts[1:], characters))  # tokens that share a character have the same offsets
    ends[-1:] = characters
    return np.diff(np.maximum.accumulate(ends), prepend=0).astype(np.int32)
