"""Runs the language model for an analysis: over a few texts, or over windows that were encoded earlier."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis import Dictionary, EncodedCorpus, Family
from bsf_jax.analysis.encoded import read_by_window
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.tokenizer import tokenizer_of
from bsf_jax.data.capture import capture
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import USUAL_CONTEXT
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import Document, StoredDocument
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.windows import Layout, edges_of, ranges
from bsf_jax.lm import LanguageModel

_ENCODED_AT_ONCE = 2**15


def encode_documents(
    dictionary: Dictionary, model: LanguageModel, documents: Sequence[Document]
) -> tuple[EncodedCorpus, Float[np.ndarray, "N d"]]:
    """Encodes a few documents in memory, in order. Returns their codes and their activations.

    They are cut into windows of the context length that the dictionary was trained on.
    """
    tokenizer = tokenizer_of(model.repository)
    tokenized = list(tokenizer.tokenize(documents))
    ids = np.arange(len(tokenized))
    token_ids = np.concatenate([each.token_ids for each in tokenized])
    edges = edges_of(np.array([len(each.token_ids) for each in tokenized]))
    context_length = (dictionary.site and dictionary.site.context_length) or USUAL_CONTEXT
    added = added_positions(dictionary, model)
    layout = Layout(ids, ids.astype(np.uint64), edges, context_length, added_positions=added)
    x = _activations(dictionary, model, token_ids, np.diff(layout.window_edges))
    rows = np.arange(len(token_ids))
    codes = encode_rows(dictionary, x, token_ids, layout.documents_at(rows), layout.positions_at(rows))
    vocabulary = tokenizer.vocabulary()
    texts = ((StoredDocument(each.document, each.token_lengths), each.token_ids) for each in tokenized)
    spelling = Spelling.of(texts, vocabulary)
    encoded = EncodedCorpus(dictionary, codes, documents, vocabulary, spelling=spelling)
    return dataclasses.replace(encoded, residuals=lambda rows: x[rows].astype(np.float32)), x


def added_positions(dictionary: Dictionary, model: LanguageModel) -> int:
    """Returns how many positions of each window hold its delimiters, and so no token of the text."""
    return delimiters_of(model.repository, dictionary.site.delimiters if dictionary.site else None).positions


def encode_rows(dictionary: Dictionary, x: Float[np.ndarray, "N d"], *ids: Int[np.ndarray, " N"]) -> PackedCodes:
    """Encodes every row, even one that training would mask. `ids` are the token ids, document ids and positions."""
    encoder = MeshEncoder(dictionary, 1024)
    kept = np.ones(len(x), bool)
    parts = []
    for start in range(0, len(x), _ENCODED_AT_ONCE):
        rows = slice(start, start + _ENCODED_AT_ONCE)
        codes = encoder(x[rows])
        parts.append(PackedCodes.pack(codes, kept[rows], *(each[rows] for each in ids)))
    return PackedCodes.join(parts)


def encode_templates(dictionary: Dictionary, model: LanguageModel, family: Family) -> EncodedCorpus:
    """Encodes each member of a family in each of its templates.

    The sentences are grouped by template, so that the two halves of a split have no template in common.
    """
    words = [word for spellings in family.members for word in spellings[:3]]
    sentences = [Document(template.replace("{}", word), "", {}) for template in family.templates for word in words]
    encoded, _ = encode_documents(dictionary, model, sentences)
    return dataclasses.replace(encoded, groups=np.arange(len(sentences)) // len(words))


def with_residuals(encoded: EncodedCorpus, load_model: Callable[[], LanguageModel]) -> EncodedCorpus:
    """Returns the same codes, with a way to get raw activations that no store holds: the model computes them again."""
    positions = encoded.codes.positions
    window_edges = np.append(np.flatnonzero(positions == 1), len(positions))

    def run_windows(windows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        starts, stops = window_edges[windows], window_edges[windows + 1]
        token_ids = encoded.codes.token_ids[ranges(starts, stops)]
        return _activations(encoded.dictionary, load_model(), token_ids, stops - starts)

    # Whole windows are run, since an encoder also reads the tokens after a row.
    residuals = read_by_window(run_windows, window_edges, encoded.dictionary.frames.shape[2])
    return dataclasses.replace(encoded, residuals=residuals, samples=16)


def _activations(
    dictionary: Dictionary, model: LanguageModel, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "N d"]:
    if not dictionary.site or model.width != dictionary.frames.shape[2]:
        raise BsfError(f"{dictionary} does not read {model.repository.name}, whose width is {model.width}.")
    return capture(model, dictionary.site, token_ids, lengths)
