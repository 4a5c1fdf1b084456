"""The page's search index: every encoded word, and the blocks that fire most on it."""

from collections.abc import Iterator
from typing import Any

from bsf_jax.analysis.blocks.word_index import Hits, WordIndex
from bsf_jax.report.packing import percents, rounded

WORDS_PER_PART = 256
_MOST_HITS = 50
_HITS_PER_USE = 8  # a rare word keeps fewer, since most words are rare


def hit_parts(index: WordIndex) -> Iterator[list[dict[str, Any]]]:
    """Yields the hits of each word, in the order of `index.words`, a few hundred words at a time."""
    for start in range(0, len(index.words), WORDS_PER_PART):
        stop = start + WORDS_PER_PART
        yield list(map(_strongest, index.hits(start, stop), index.counts[start:stop]))


def _strongest(hits: Hits, uses: int) -> dict[str, Any]:
    kept = slice(min(_MOST_HITS, _HITS_PER_USE * uses))
    return {
        "total": len(hits.blocks),
        "blocks": hits.blocks[kept].tolist(),
        "strengths": rounded(hits.strengths[kept], 2),
        "percents": percents(hits.shares[kept]),
    }
