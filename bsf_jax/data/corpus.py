"""Documents as token ids, laid out in windows."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from bsf_jax.errors import BsfError
from bsf_jax.formats.text import Document
from bsf_jax.formats.windows import Layout, edges_of

_CHARACTERS_PER_CALL = 2**20


@dataclasses.dataclass(frozen=True)
class Corpus:
    token_ids: Int[np.ndarray, " N"]
    layout: Layout

    def digest(self) -> str:
        digest = hashlib.sha256(self.layout.document_edges.data)
        digest.update(self.token_ids.data)
        return digest.hexdigest()[:16]


def tokenize(documents: Iterator[Document], tokenizer: Any, max_tokens: int, context_length: int) -> Corpus:
    """Reads documents until it has `max_tokens`. A document's id is its place in `documents`."""
    pieces: list[np.ndarray] = []
    hashes: list[bytes] = []
    remaining = max_tokens
    with tqdm(total=max_tokens, desc="Tokenizing", unit="tok", unit_scale=True, delay=2, leave=False) as progress:
        for text, token_ids in _encode(documents, tokenizer):
            pieces.append(np.array(token_ids[:remaining], np.int32))
            hashes.append(hashlib.sha256(text.encode()).digest()[:8])
            remaining -= len(pieces[-1])
            progress.update(len(pieces[-1]))
            if not remaining:
                break
    if remaining == max_tokens:
        raise BsfError("The text is empty: no file holds a document.")
    return lay_out(pieces, hashes, context_length)


def lay_out(documents: Sequence[Int[np.ndarray, " tokens"]], hashes: Sequence[bytes], context_length: int) -> Corpus:
    document_hashes = np.frombuffer(b"".join(hashes), "<u8")
    lengths = np.array([len(document) for document in documents])
    order = np.argsort(document_hashes, kind="stable")
    order = order[lengths[order] > 0]
    layout = Layout(order, document_hashes[order], edges_of(lengths[order]), context_length)
    return Corpus(np.concatenate([documents[i] for i in order]), layout)


def encode(tokenizer: Any, texts: list[str], is_chat: bool = False, **options: Any) -> Any:
    """Text that spells out "<|endoftext|>" gets those characters, not an attention sink in its middle."""
    plain = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(texts, split_special_tokens=not is_chat, **plain, **options)


def _encode(documents: Iterator[Document], tokenizer: Any) -> Iterator[tuple[str, list[int]]]:
    while some := _next_documents(documents):
        for is_chat, group in itertools.groupby(some, lambda document: document.is_chat):
            texts = [document.text for document in group]
            yield from zip(texts, encode(tokenizer, texts, is_chat)["input_ids"], strict=True)


def _next_documents(documents: Iterator[Document]) -> list[Document]:
    """Enough text to keep the tokenizer's threads busy."""
    some, characters = [], 0
    for document in itertools.islice(documents, 4096):
        some.append(document)
        characters += len(document.text)
        if characters >= _CHARACTERS_PER_CALL:
            break
    return some
