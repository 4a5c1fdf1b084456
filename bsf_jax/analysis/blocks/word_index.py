"""Finds the blocks that respond most to a word, for the lens and for the report's search."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.formats.windows import edges_of, ranges

_FEWEST_USES_OF_A_PHRASE = 5  # so that the index gives away no sentence
_MOST_PHRASES = 10_000
_LONGEST_PHRASE = 4  # in words and marks: "U.S." has four
_LONGEST_WORD = 12  # in tokens. A longer run of letters is a hash.
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so a run of their letters is a clause, and no word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Python's \w leaves out accents and the Indic vowel signs.
_LETTER = re.compile(rf"(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0963\u0970-\u0dff]")


class Hits(NamedTuple):
    """The blocks that fire on one word, best first."""

    blocks: Int[np.ndarray, " n"]
    shares: Float[np.ndarray, " n"]  # the recall: the share of the word's uses on which the block is active
    precisions: Float[np.ndarray, " n"]  # the share of the block's energy that lies on the word


def rank_blocks(
    encoded: EncodedCorpus, rows: Int[np.ndarray, " n"], counts: Int[np.ndarray, " words"]
) -> Iterator[Hits]:
    """Yields the hits of each of some words, ranked by recall times precision.

    So a block must fire on the word, and mostly on that. The first `counts[0]` rows are the first word's, and so on.
    """
    codes = encoded.codes
    entries = ranges(codes.edges[rows], codes.edges[rows + 1])
    word_of_entry = np.arange(len(counts)).repeat(counts).repeat(codes.counts[rows])
    pairs, pair_of_entry = np.unique(word_of_entry * encoded.num_blocks + codes.blocks[entries], return_inverse=True)
    words, blocks = np.divmod(pairs, encoded.num_blocks)
    norms = encoded.norms_of(entries)
    recalls = np.bincount(pair_of_entry) / counts[words]
    precisions = np.bincount(pair_of_entry, norms**2) / np.maximum(encoded.energies[blocks], 1e-30)
    best_first = np.lexsort((-recalls * precisions, words))
    for hits in np.split(best_first, np.searchsorted(words, np.arange(1, len(counts)))):
        yield Hits(blocks[hits], recalls[hits], precisions[hits])


class WordIndex:
    """An index of every token and word of encoded text, and of its common phrases, such as "U.S." or "United States".

    What takes several tokens counts at its last. Letter case and the white space around a word are ignored.

    >>> from bsf_jax.analysis import toy_codes
    >>> index = WordIndex(toy_codes())
    >>> index.words[0], next(index.hits(0, 1)).blocks.tolist()
    ('appeal', [3])
    """

    def __init__(self, encoded: EncodedCorpus, with_phrases: bool = True):
        self._encoded = encoded
        has_text = np.array([bool(token) for token in encoded.tokens(slice(None))])
        units = _units(encoded, has_text)
        long_words = [units.texts[text].strip() for text in units.ids[units.is_long]]
        phrases = _common_phrases(units, encoded.codes.document_ids) if with_phrases else []
        self.words: list[str] = sorted({*encoded.words.pieces, *long_words, *(phrase for phrase, _ in phrases)})
        number_of = {word: number for number, word in enumerate(self.words)}

        of_tokens = np.array([number_of[word] for word in encoded.words.pieces], np.int32)[encoded.words.ids[has_text]]
        of_long_words = np.array([number_of[word] for word in long_words], np.int32)
        of_phrases = [np.full(len(its_rows), number_of[phrase], np.int32) for phrase, its_rows in phrases]
        numbers = np.concatenate([of_tokens, of_long_words, *of_phrases])
        rows_of_phrases = [its_rows for _, its_rows in phrases]
        rows = np.concatenate([np.flatnonzero(has_text), units.last_rows[units.is_long], *rows_of_phrases])
        self.counts: Int[np.ndarray, " words"] = np.bincount(numbers, minlength=len(self.words))
        self._rows_by_word = rows[np.argsort(numbers, kind="stable")]
        self._edges = edges_of(self.counts)

    def hits(self, start: int, stop: int) -> Iterator[Hits]:
        """Yields the hits of each of `words[start:stop]`. That is much quicker than a search for each."""
        counts = self.counts[start:stop]
        return rank_blocks(self._encoded, self._rows_by_word[self._edges[start] :][: counts.sum()], counts)


class _Units(NamedTuple):
    """Text cut into words and other tokens. The tokens of one character are never parted."""

    texts: list[str]  # the distinct ones, in lower case, with any white space before them
    ids: Int[np.ndarray, " n"]  # each unit's place in `texts`
    last_rows: Int[np.ndarray, " n"]
    is_long: Bool[np.ndarray, " n"]  # it takes several tokens that have text


def _units(encoded: EncodedCorpus, has_text: Bool[np.ndarray, " N"]) -> _Units:
    labels = encoded.labels
    rows = np.flatnonzero(has_text)
    token_ids = labels.ids[rows]
    starts_with_letter = np.array([bool(_LETTER.match(piece[:1])) for piece in labels.pieces])[token_ids]
    ends_with_letter = np.array([bool(_LETTER.match(piece[-1:])) for piece in labels.pieces])[token_ids]
    is_same_document = np.diff(encoded.codes.document_ids[rows]) == 0
    is_last = np.append(~(ends_with_letter[:-1] & starts_with_letter[1:] & is_same_document), True)
    run_lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
    is_last |= np.repeat(run_lengths > _LONGEST_WORD, run_lengths)
    lasts = np.flatnonzero(is_last)
    firsts = np.append(0, lasts[:-1] + 1)

    numbers: dict[str, int] = {}
    ids = np.array([numbers.setdefault(piece.lower(), len(numbers)) for piece in labels.pieces])[token_ids[lasts]]
    for unit in np.flatnonzero(firsts < lasts).tolist():
        word = "".join(encoded.tokens(rows[firsts[unit] : lasts[unit] + 1]))
        ids[unit] = numbers.setdefault(word.lower(), len(numbers))
    return _Units(list(numbers), ids, rows[lasts], firsts < lasts)


def _common_phrases(units: _Units, document_ids: Int[np.ndarray, " N"]) -> list[tuple[str, Int[np.ndarray, " uses"]]]:
    """Returns the commonest phrases, each with the last row of each of its uses."""
    documents = np.append(document_ids[units.last_rows], -1)
    names, name_of_text = np.unique(np.array([text.strip() for text in units.texts], object), return_inverse=True)
    ends = np.arange(len(units.ids))  # the last unit of each use of a phrase that is still growing
    phrase_of_use = name_of_text[units.ids]
    phrases = names.tolist()
    found = []
    for _ in range(_LONGEST_PHRASE - 1):
        goes_on = documents[ends + 1] == documents[ends]
        ends = ends[goes_on] + 1
        pairs = phrase_of_use[goes_on].astype(np.int64) * len(units.texts) + units.ids[ends]
        pairs, pair_of_use, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        common = np.flatnonzero(counts >= _FEWEST_USES_OF_A_PHRASE)
        shorter, added = np.divmod(pairs[common], len(units.texts))
        phrases = [phrases[start] + units.texts[unit] for start, unit in zip(shorter, added, strict=True)]
        is_common = counts[pair_of_use] >= _FEWEST_USES_OF_A_PHRASE
        ends = ends[is_common]
        phrase_of_use = np.searchsorted(common, pair_of_use[is_common])
        rows = np.split(units.last_rows[ends[np.argsort(phrase_of_use, kind="stable")]], counts[common].cumsum())
        found += [(phrase, its_rows) for phrase, its_rows in zip(phrases, rows, strict=False) if _is_phrase(phrase)]
    return sorted(found, key=lambda phrase: -len(phrase[1]))[:_MOST_PHRASES]


def _is_phrase(text: str) -> bool:
    """Says whether a text is two words, such as "united states", or has no space, such as "u.s." or "c++"."""
    return bool(re.fullmatch(r"\S+|\w\S* \S*\w", text))
