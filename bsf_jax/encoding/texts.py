"""Runs the language model for an analysis: over a few texts, or over windows that were encoded earlier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis import Dictionary, EncodedCorpus, Family
from bsf_jax.data.capture import collect_activations, run_windows
from bsf_jax.data.tokenizer import Tokenizer
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import USUAL_CONTEXT
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import StoredDocument
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.text import Document
from bsf_jax.formats.windows import Layout, edges_of, ranges
from bsf_jax.lm import LanguageModel

_ENCODED_AT_ONCE = 2**15
_tokenizer_of = functools.lru_cache(maxsize=1)(Tokenizer)  # its vocabulary takes seconds to decode


def encode_documents(
    dictionary: Dictionary, model: LanguageModel, documents: Sequence[Document]
) -> tuple[EncodedCorpus, Float[np.ndarray, "N d"]]:
    """In memory and in order, in windows of the context that the dictionary was trained on. Also their activations."""
    tokenizer = _tokenizer_of(model.repository)
    tokenized = list(tokenizer.tokenize(documents))
    ids = np.arange(len(tokenized))
    token_ids = np.concatenate([each.token_ids for each in tokenized])
    edges = edges_of(np.array([len(each.token_ids) for each in tokenized]))
    layout = Layout(ids, ids.astype(np.uint64), edges, _context(dictionary))
    x = _residuals(dictionary, model, token_ids, np.diff(layout.window_edges))
    rows = np.arange(len(token_ids))
    codes = encode_rows(dictionary, x, token_ids, layout.documents_at(rows), layout.positions_at(rows))
    vocabulary = tokenizer.vocabulary()
    texts = ((StoredDocument(each.document, each.token_lengths), each.token_ids) for each in tokenized)
    spelling = Spelling.of(texts, vocabulary)
    return EncodedCorpus(
        dictionary, codes, documents, vocabulary, lambda rows: x[rows].astype(np.float32), spelling=spelling
    ), x


def encode_rows(dictionary: Dictionary, x: Float[np.ndarray, "N d"], *ids: Int[np.ndarray, " N"]) -> PackedCodes:
    encoder, kept, parts = MeshEncoder(dictionary, 1024), dictionary.keeps(x), []
    for rows in (slice(start, start + _ENCODED_AT_ONCE) for start in range(0, len(x), _ENCODED_AT_ONCE)):
        parts.append(PackedCodes.pack(encoder(x[rows][kept[rows]]), kept[rows], *(each[rows] for each in ids)))
    return PackedCodes.join(parts)


def encode_templates(dictionary: Dictionary, model: LanguageModel, family: Family) -> EncodedCorpus:
    """Each member in each template. The halves of a split then have no template in common."""
    words = [word for spellings in family.members for word in spellings[:3]]
    sentences = [Document(template.replace("{}", word), "", {}) for template in family.templates for word in words]
    encoded, _ = encode_documents(dictionary, model, sentences)
    return dataclasses.replace(encoded, groups=np.arange(len(sentences)) // len(words))


def with_residuals(encoded: EncodedCorpus, load_model: Callable[[], LanguageModel]) -> EncodedCorpus:
    """For codes whose raw activations no store has: the model computes them again."""

    def residuals(rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        lengths = encoded.codes.positions[rows]
        token_ids = encoded.codes.token_ids[ranges(rows + 1 - lengths, rows + 1)]
        return _residuals(encoded.dictionary, load_model(), token_ids, lengths)[lengths.cumsum() - 1].astype(np.float32)

    return dataclasses.replace(encoded, residuals=residuals, samples=16)


def _residuals(dictionary: Dictionary, model: LanguageModel, token_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if not dictionary.site or model.width != dictionary.frames.shape[2]:
        raise BsfError(f"{dictionary} does not read {model.repository.name}, whose width is {model.width}.")
    layers, longest = [dictionary.site.layer], max(_context(dictionary), int(lengths.max()) + 1)
    return collect_activations(model, run_windows(model, token_ids, lengths, layers, longest), len(token_ids), layers)[
        0
    ]


def _context(dictionary: Dictionary) -> int:
    return (dictionary.site and dictionary.site.context_length) or USUAL_CONTEXT
