"""Finds the blocks that fire on a word."""

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.formats.windows import edges_of, ranges

_LONGEST_WORD = 12  # in tokens. A longer run of letters is a hash, or a clause in a script that has no spaces.
# Python's \w leaves out accents and the Indic vowel signs.
_LETTER = re.compile(r"[\w\u0300-\u036f\u0900-\u0963\u0970-\u0dff]")


class Hits(NamedTuple):
    """The blocks that fire on one word, strongest first."""

    blocks: Int[np.ndarray, " n"]
    strengths: Float[np.ndarray, " n"]  # the mean norm on the word, counting 0 where the block is not active
    shares: Float[np.ndarray, " n"]  # the share of the word's uses on which the block is active


class WordIndex:
    """An index of every token of encoded text, and of every word that takes several tokens, at its last token.

    Letter case and the white space around a word are ignored.

    >>> from bsf_jax.analysis import toy_codes
    >>> hits = WordIndex(toy_codes()).search("march")
    >>> hits.blocks.tolist(), hits.shares.tolist()
    ([0], [1.0])
    """

    def __init__(self, encoded: EncodedCorpus):
        self._encoded = encoded
        long_words, last_rows = _long_words(encoded)
        self.words: list[str] = sorted({*encoded.words.pieces, *long_words})
        number_of = {word: number for number, word in enumerate(self.words)}
        of_tokens = np.array([number_of[word] for word in encoded.words.pieces], np.int32)[encoded.words.ids]
        of_long_words = np.array([number_of[word] for word in long_words], np.int32)
        numbers = np.concatenate([of_tokens, of_long_words])
        rows = np.concatenate([np.arange(encoded.num_tokens), last_rows])
        self.counts: Int[np.ndarray, " words"] = np.bincount(numbers, minlength=len(self.words))
        self._rows_by_word = rows[np.argsort(numbers, kind="stable")]
        self._edges = edges_of(self.counts)

    def search(self, word: str) -> Hits:
        """Returns the blocks that fire on a word. There are none if the word was not encoded."""
        word = word.strip().lower()
        number = bisect.bisect_left(self.words, word)
        if self.words[number : number + 1] != [word]:
            return Hits(np.empty(0, int), np.empty(0), np.empty(0))
        return next(self.hits(number, number + 1))

    def hits(self, start: int, stop: int) -> Iterator[Hits]:
        """Yields the hits of each of `words[start:stop]`. That is much quicker than a search for each."""
        codes = self._encoded.codes
        counts = self.counts[start:stop]
        rows = self._rows_by_word[self._edges[start] : self._edges[start + len(counts)]]
        entries = ranges(codes.edges[rows], codes.edges[rows + 1])
        places = np.arange(len(counts)).repeat(counts).repeat(codes.counts[rows]), codes.blocks[entries]
        # The real parts add up the norms, and the imaginary parts count the uses.
        values = self._encoded.norms_of(entries) + 1j
        sums = scipy.sparse.csr_array((values, places), (len(counts), self._encoded.num_blocks))
        for count, first, last in zip(counts, sums.indptr[:-1], sums.indptr[1:], strict=True):
            order = first + np.argsort(-sums.data[first:last].real, kind="stable")
            means = sums.data[order] / count
            yield Hits(sums.indices[order], means.real, means.imag)


def _long_words(encoded: EncodedCorpus) -> tuple[list[str], Int[np.ndarray, " n"]]:
    """Returns each use of a word that takes several tokens, and the row of its last token."""
    labels = encoded.labels
    starts_with_letter = np.array([bool(_LETTER.match(piece[:1])) for piece in labels.pieces])[labels.ids]
    ends_with_letter = np.array([bool(_LETTER.match(piece[-1:])) for piece in labels.pieces])[labels.ids]
    is_joined_to_next = ends_with_letter[:-1] & starts_with_letter[1:] & (np.diff(encoded.codes.document_ids) == 0)
    lasts = np.flatnonzero(np.append(~is_joined_to_next, True))
    firsts = np.append(0, lasts[:-1] + 1)
    is_long = (firsts < lasts) & (lasts - firsts < _LONGEST_WORD)
    firsts = firsts[is_long]
    lasts = lasts[is_long]
    words = (encoded.tokens(slice(first, last + 1)) for first, last in zip(firsts, lasts, strict=True))
    return ["".join(tokens).strip().lower() for tokens in words], lasts
