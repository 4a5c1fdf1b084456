"""Finds the blocks that fire on given words in the encoded corpus."""

import dataclasses
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax import left_out
from bsf_jax.analysis import EncodedCorpus, Family
from bsf_jax.analysis.blocks.word_index import rank_blocks
from bsf_jax.analysis.manifolds.families import Occurrences, find_family
from bsf_jax.errors import BsfError
from bsf_jax.lens import display
from bsf_jax.lens.resources import Resources


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Matches:
    """The blocks that respond most to some words, best first.

    Attributes:
        words: What was searched for.
        absent: Those of `words` that the corpus does not hold.
        occurrences: How often those words occur in the corpus.
        blocks: The blocks' ids.
        recall: The share of the occurrences on which each block fires.
        precision: The share of each block's energy, over the whole corpus, that lies on those occurrences.
    """

    words: list[str]
    absent: list[str]
    occurrences: int
    blocks: list[int]
    recall: Float[np.ndarray, " n"]
    precision: Float[np.ndarray, " n"]
    _resources: Resources

    def __repr__(self) -> str:
        lines = [f"Blocks for {display.quoted(self.words)}, in {self.occurrences:,} places:"]
        for block, recall, precision, tokens in self._rows():
            shares = f"fires on {recall:4.0%} of them, which hold {precision:4.0%} of the block's energy"
            lines.append(f"{block:>6}  {shares}  {display.quoted(tokens)}")
        if self.absent:
            lines.append(f"The corpus does not hold {display.quoted(self.absent)}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return display.html("matches", matches=self, rows=self._rows())

    def _rows(self) -> list[tuple[int, float, float, list[str]]]:
        labels = [self._resources.label(block, 8) for block in self.blocks]
        return list(zip(self.blocks, self.recall.tolist(), self.precision.tolist(), labels, strict=True))


def search(resources: Resources, words: Any, count: int) -> Matches:
    """Ranks blocks by how they respond to the argument `words`, which counts as one word with several spellings."""
    corpus = resources.corpus
    if isinstance(words, str):
        words = [words]
    found = find_words(corpus, "words", words)
    rows = np.unique(found.rows)
    if not len(rows):
        raise BsfError(f"The corpus does not hold {reprlib.repr(words)}. Whole words match, in the letter case given.")
    held = {words[member].strip() for member in np.unique(found.members)}
    # A word may occur only inside a longer phrase of the list, which takes the match.
    absent = [word for word in words if word.strip() not in held and not len(find_words(corpus, "words", [word]).rows)]
    left_out.report(len(absent), "word", f"the corpus does not hold {display.quoted(absent)}")
    (hits,) = rank_blocks(corpus, rows, np.array([len(rows)]))
    best = np.flatnonzero(hits.precisions)[:count]
    blocks = hits.blocks[best].tolist()
    return Matches(list(words), absent, len(rows), blocks, hits.shares[best], hits.precisions[best], resources)


def find_words(corpus: EncodedCorpus, name: str, words: Sequence[str]) -> Occurrences:
    """Returns each place where one of the words occurs. They are the value of the argument `name`."""
    is_list = isinstance(words, list | tuple) and len(words) > 0
    if not is_list or not all(isinstance(word, str) and word.strip() for word in words):
        raise BsfError(f"{name} must hold text, such as 'March', not {reprlib.repr(words)}.")
    return find_family(corpus, Family("words", [[word.strip()] for word in words]))
