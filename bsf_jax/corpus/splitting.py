"""Cuts a record of a corpus into documents: at separators, and wherever it is too long to tokenize in one piece."""

import dataclasses
import io
import re
from collections.abc import Iterator

import numpy as np

from bsf_jax import left_out
from bsf_jax.corpus.special_tokens import SpecialTokens
from bsf_jax.formats.documents import Document
from bsf_jax.readers.text import PLAIN_DOCUMENT_CHARACTERS, passages

# A longer record is cut into passages, as a plain file is, so that a small sample never pays for all of it.
_LONGEST_CHARACTERS = 2**20
_CHARACTERS_PER_TOKEN = 4


def split(record: Document, special: SpecialTokens, counts: left_out.Counts) -> list[Document]:
    """Returns the documents in a record, and counts the tokens that belong to none. Nearly every record is one."""
    cut = _text_parts if record.token_ids is None else _id_parts
    parts = list(cut(record, special, counts))
    if len(parts) < 2:
        return parts
    return [dataclasses.replace(part, origin=f"{record.origin}, part {i}") for i, part in enumerate(parts, start=1)]


def _text_parts(record: Document, special: SpecialTokens, counts: left_out.Counts) -> Iterator[Document]:
    texts = [record.text]
    if not record.is_chat and any(separator in record.text for separator in special.separators):
        texts = _between_separators(record, special, counts)
    for text in texts:
        for passage in passages(io.StringIO(text)) if len(text) > _LONGEST_CHARACTERS else [text]:
            if passage.strip():
                yield record if passage is record.text else dataclasses.replace(record, text=passage)


def _between_separators(record: Document, special: SpecialTokens, counts: left_out.Counts) -> list[str]:
    """Cuts the text at each separator, which takes the line ends around it."""
    separator = "|".join(map(re.escape, special.separators))
    texts = [text.strip("\n") for text in re.split(separator, record.text)]
    counts.add("separator", "it ends a document, and gets no row", record.origin, len(texts) - 1)
    # Some tokenizers read a word differently straight after BOS, so a text that starts with both keeps them.
    first = re.match(f"({separator})(?=[^\n])", record.text)
    if first and texts[1].strip() and special.separators[first[0]] in special.delimiters.opening:
        texts[1] = first[0] + texts[1]
    return texts


def _id_parts(record: Document, special: SpecialTokens, counts: left_out.Counts) -> Iterator[Document]:
    row = np.asarray(record.token_ids)
    documents = special.documents_in(row, record.has_mask)
    cause = "padding, a separator of documents, or a delimiter that every window gets anyway"
    counts.add("token id", cause, record.origin, len(row) - sum(map(len, documents)))
    for positions in documents:
        is_long = len(positions) * _CHARACTERS_PER_TOKEN > _LONGEST_CHARACTERS
        size = PLAIN_DOCUMENT_CHARACTERS // _CHARACTERS_PER_TOKEN if is_long else len(positions)
        for start in range(0, len(positions), size):
            yield dataclasses.replace(record, token_ids=row[positions[start : start + size]])
