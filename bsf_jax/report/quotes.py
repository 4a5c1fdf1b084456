"""Decides which passages of the corpus the page holds, so that the corpus cannot be put together from the page.

Each block wishes for some passages. All blocks get their first wish, then their second, and so on, until a set share of
the corpus is quoted. A block then takes its other examples from what is quoted anyway.

Passages that touch are joined into an *excerpt*. The page holds the excerpts in alphabetical order, and never a row's
number. It knows a token only by its *place*: its number among all the quoted tokens.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.formats.windows import ranges

TOKENS_BEFORE = 16  # a passage shows this many tokens before the one that it is about
TOKENS_AFTER = 6
NOT_QUOTED = -1
_LEAST_TOKENS_BEFORE = 6  # a token with less of its context in an excerpt has no passage
_PASSAGES_PER_EXCERPT = 4  # at most, so that no long stretch of a document is quoted


class Surroundings:
    """The rows that the passage about a row shows: some tokens on each side within its document, or its whole image."""

    def __init__(self, encoded: EncodedCorpus):
        patches = len(encoded.vocabulary) if patch_grid(encoded.vocabulary) else 0
        self._before = patches or TOKENS_BEFORE
        self._after = patches or TOKENS_AFTER
        self.length = self._before + 1 + self._after
        self.starts_document = np.diff(encoded.codes.document_ids, prepend=-1) != 0
        self._edges = np.append(np.flatnonzero(self.starts_document), encoded.num_tokens)
        self._document_of_row = self.starts_document.cumsum() - 1

    def documents(self, rows: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Returns the rows at which each row's document starts and stops."""
        documents = self._document_of_row[rows]
        return self._edges[documents], self._edges[documents + 1]

    def passages(self, rows: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Returns the rows at which each row's passage starts and stops."""
        return self._around(rows, self._before, self._after)

    def peaks(self, rows: Int[np.ndarray, " n"], norms: Float[np.ndarray, " n"]) -> Int[np.ndarray, " peaks"]:
        """Returns the uses of a block that no use near them beats, strongest first, as indices into its `rows`."""
        strongest_first = np.argsort(-norms, kind="stable")
        ranks = np.zeros(len(rows) + 1, int)  # reduceat needs a spare element for a range that ends with the array
        ranks[strongest_first] = np.arange(len(rows))
        near = np.searchsorted(rows, self._around(rows, self._before, self._before))
        best_ranks = np.minimum.reduceat(ranks, near.T.ravel())[::2]
        return strongest_first[(best_ranks == ranks[:-1])[strongest_first]]

    def _around(self, rows: Int[np.ndarray, " n"], before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = self.documents(rows)
        return np.maximum(rows - before, starts), np.minimum(rows + after + 1, stops)


class Quotes:
    """The excerpts that the page holds.

    Args:
        encoded: The corpus.
        surroundings: Its passages.
        wishes: For each block, the rows whose passages it would like to show, the most wanted first.
        share: The largest share of the corpus to quote.

    Attributes:
        rows: The row at each place.
        excerpts: The number of the excerpt at each place.
        place_of_row: Each row's place, or `NOT_QUOTED`.
        has_passage: Whether a row is quoted with enough of its context to be shown.
    """

    def __init__(
        self, encoded: EncodedCorpus, surroundings: Surroundings, wishes: Sequence[Int[np.ndarray, " n"]], share: float
    ):
        is_quoted = _grant(_in_turns(wishes, encoded.uses), surroundings, share)
        continues = is_quoted & np.roll(is_quoted, 1) & ~surroundings.starts_document
        starts = np.flatnonzero(is_quoted & ~continues)
        stops = np.flatnonzero(is_quoted & ~np.roll(continues, -1)) + 1
        texts = ["".join(encoded.tokens(slice(start, stop))) for start, stop in zip(starts, stops, strict=True)]
        alphabetical = sorted(range(len(texts)), key=texts.__getitem__)
        starts = starts[alphabetical]
        stops = stops[alphabetical]

        self.rows = ranges(starts, stops)
        self.excerpts = np.repeat(np.arange(len(starts)), stops - starts)
        self.place_of_row = np.full(encoded.num_tokens, NOT_QUOTED)
        self.place_of_row[self.rows] = np.arange(len(self.rows))
        its_start = starts[self.excerpts]
        has_context = (self.rows - its_start >= _LEAST_TOKENS_BEFORE) | surroundings.starts_document[its_start]
        self.has_passage = np.zeros(encoded.num_tokens, bool)
        self.has_passage[self.rows[has_context]] = True


def _in_turns(wishes: Sequence[Int[np.ndarray, " n"]], uses: Int[np.ndarray, " G"]) -> Int[np.ndarray, " wishes"]:
    """Orders all wishes by turn. In a turn, rare blocks go first, since others' passages seldom hold their uses."""
    turns = np.concatenate([np.arange(len(its_wishes)) for its_wishes in wishes])
    uses_of_wisher = np.repeat(uses, [len(its_wishes) for its_wishes in wishes])
    return np.concatenate(wishes)[np.lexsort((uses_of_wisher, turns))]


def _grant(rows: Int[np.ndarray, " wishes"], surroundings: Surroundings, share: float) -> Bool[np.ndarray, " N"]:
    """Quotes the passages of these rows in order, until the next would pass `share`. Returns which rows are quoted."""
    is_quoted = bytearray(len(surroundings.starts_document))
    room = share * len(is_quoted)
    longest_excerpt = _PASSAGES_PER_EXCERPT * surroundings.length if share < 1 else len(is_quoted)
    bounds = np.column_stack([*surroundings.passages(rows), *surroundings.documents(rows)])
    for start, stop, document_start, document_stop in bounds.tolist():
        added = is_quoted.count(0, start, stop)
        if added > room:
            break
        excerpt_start = max(is_quoted.rfind(0, document_start, start) + 1, document_start)
        next_gap = is_quoted.find(0, stop, document_stop)
        excerpt_stop = document_stop if next_gap < 0 else next_gap
        if excerpt_stop - excerpt_start <= longest_excerpt:
            is_quoted[start:stop] = b"\1" * (stop - start)
            room -= added
    return np.frombuffer(is_quoted, bool)
