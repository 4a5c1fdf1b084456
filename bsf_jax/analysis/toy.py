"""A small made-up corpus, for trying the analyses without a language model."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.manifolds.families import FAMILIES
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import Document
from bsf_jax.formats.normalization import UNCHANGED

_TOPICS = {
    "time": FAMILIES["months"].labels,
    "animals": ["cat", "dog", "horse", "sheep", "goat", "wolf"],
    "food": ["bread", "rice", "cheese", "soup", "apple", "bean"],
    "law": ["court", "judge", "trial", "appeal", "jury", "verdict"],
}
_BLOCK_SIZE = 3
_DOCUMENTS = 200
_DOCUMENT_TOKENS = 16


def toy_codes(seed: int = 0) -> EncodedCorpus:
    """Returns made-up encoded text. Block 0 fires on months, and blocks 1 to 3 on animals, food and law.

    Each block holds its words on a ring, and each document uses the words of one block.

    Args:
        seed: Draws the words and the noise. The dictionary is always the same.

    >>> toy_codes().tokens(slice(3))
    [' November', ' August', ' July']
    """
    rng = np.random.default_rng(seed)
    width = len(_TOPICS) * _BLOCK_SIZE
    frames = np.eye(width, dtype=np.float32).reshape(len(_TOPICS), _BLOCK_SIZE, width)
    unchanged = UNCHANGED._replace(mean=np.zeros(width, np.float32))
    dictionary = Dictionary(frames, np.ones(len(frames), np.float32), unchanged, k=1, site=None, config={}, metrics={})

    document_ids, offsets = np.divmod(np.arange(_DOCUMENTS * _DOCUMENT_TOKENS), _DOCUMENT_TOKENS)
    topics = document_ids % len(_TOPICS)
    word_counts = np.array([len(words) for words in _TOPICS.values()])
    places = rng.integers(word_counts[topics])
    token_ids = (word_counts.cumsum() - word_counts)[topics] + places
    angles = 2 * np.pi * places / word_counts[topics]
    points = np.column_stack([np.full(len(angles), 2), np.cos(angles), np.sin(angles)])
    x = np.einsum("nb,nbd->nd", points, frames[topics]) + 0.05 * rng.standard_normal((len(points), width))

    codes = PackedCodes.pack(dictionary.encode(x), np.ones(len(x), bool), token_ids, document_ids, offsets + 1)
    vocabulary = [f" {word}" for words in _TOPICS.values() for word in words]
    domains = list(_TOPICS)
    documents = [Document("", f"toy:{i}", {"domain": domains[i % len(domains)]}) for i in range(_DOCUMENTS)]
    return EncodedCorpus(dictionary, codes, documents, vocabulary, residuals=lambda rows: x[rows])


def toy_embed(texts: Sequence[str]) -> Float[np.ndarray, "n topics"]:
    """Embeds texts of the made-up corpus, by counting each topic's words in them."""
    patterns = ["|".join([topic, *words]) for topic, words in _TOPICS.items()]
    counts = np.array([[len(re.findall(pattern, text)) for pattern in patterns] for text in texts], float)
    return counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(min=1)
