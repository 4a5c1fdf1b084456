"""Turns documents into token ids, and says which characters of the text each token spells."""

import codecs
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import transformers
from jaxtyping import Bool, Int, UInt64

from bsf_jax.data.corpus import tokenize
from bsf_jax.data.hashes import hash_of, span_hashes
from bsf_jax.errors import BsfError
from bsf_jax.formats.spelling import lengths_from_offsets
from bsf_jax.formats.text import Document
from bsf_jax.lm.repository import Repository

_CHARACTERS_PER_CALL = 2**20
_DOCUMENTS_PER_CALL = 4096
_PADDING_NAMES = {"<pad>", "[PAD]", "<|pad|>", "<|padding|>"}
_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "chat_template.*"),
)
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenized(NamedTuple):
    """A document with its tokens."""

    document: Document  # it has text, even if it came as ids
    token_ids: Int[np.ndarray, " tokens"]
    token_lengths: Int[np.ndarray, " tokens"] | None  # in characters of the text; None if the tokenizer has no offsets
    came_as_ids: bool = False


class Tokenizer:
    """A model's tokenizer."""

    def __init__(self, repository: Repository):
        self._repository = repository
        self._tokenizer = repository.tokenizer

    def digest(self) -> str:
        """Returns a digest of all that decides the tokens of a text or a conversation."""
        digest = hashlib.sha256(f"{type(self._tokenizer).__name__} {transformers.__version__}".encode())
        for path in sorted({path for pattern in _FILES for path in self._repository.folder.glob(pattern)}):
            if path.is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def tokenize(self, documents: Iterable[Document]) -> Iterator[Tokenized]:
        """Yields the documents in order. Those that are already tokenized are checked against the vocabulary."""
        for (is_text, is_chat), alike in itertools.groupby(documents, _kind_of):
            if not is_text:
                yield from map(self._from_ids, alike)
                continue
            has_offsets = self._tokenizer.is_fast
            while some := _next_documents(alike):
                texts = [document.text for document in some]
                found = tokenize(self._tokenizer, texts, is_chat, return_offsets_mapping=has_offsets)
                for i, document in enumerate(some):
                    lengths = lengths_from_offsets(found["offset_mapping"][i], len(texts[i])) if has_offsets else None
                    yield Tokenized(document, np.array(found["input_ids"][i], np.int32), lengths)

    def count(self, text: str) -> int:
        """Returns the number of tokens in a text."""
        return len(tokenize(self._tokenizer, [text])["input_ids"][0])

    def marks(self, tokenized: Tokenized) -> UInt64[np.ndarray, " marks"]:
        """Returns hashes by which a document is recognised if it is spaced or cut otherwise, or given as ids."""
        is_ordinary = ~self._is_special[tokenized.token_ids]
        ordinary = tokenized.token_ids[is_ordinary]
        text = tokenized.document.text.encode()
        contents = {b"ids" + ordinary.tobytes()}
        if tokenized.came_as_ids:  # the text that it may have been made from
            plain = text if is_ordinary.all() else b"".join(self._token_bytes[ordinary].tolist())
            contents |= {text, plain, plain.removeprefix(b" ")}
            text = plain
        contents.add(b"words" + b"".join(text.split()))
        # Rows of ids often hold several documents, with EOS between them.
        openings = np.append(0, is_ordinary.cumsum()[~is_ordinary])
        return np.union1d(np.array(list(map(hash_of, contents)), np.uint64), span_hashes(ordinary, openings))

    def is_content(self, token_ids: Int[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
        """Returns which ids to keep: not padding, and not a BOS at the start, since every window gets its own."""
        is_content = ~np.isin(token_ids, self._padding_ids)
        # A tokenizer with no padding token pads with EOS. One EOS at the end belongs to the text.
        is_text = is_content & (token_ids != self._tokenizer.eos_token_id)
        has_text_from_here = np.logical_or.accumulate(is_text[::-1])[::-1]
        is_content[1:] &= has_text_from_here[:-1]
        return is_content & np.logical_or.accumulate(is_content & (token_ids != self._repository.opening_token))

    def vocabulary(self) -> list[str]:
        r"""Returns each token's text in the middle of a document. Part of a character is written like \xe4."""
        return [piece.decode(errors="backslashreplace") for piece in self._token_bytes]

    def check_ids(self, token_ids: Int[np.ndarray, " T"], origin: str) -> None:
        """Refuses ids that are not in the vocabulary. `origin` says where they came from."""
        is_outside = (token_ids < 0) | (token_ids >= len(self._is_special))
        if is_outside.any():
            raise BsfError(
                f"{origin} has the token id {token_ids[is_outside][0]}, and the ids of {self._repository.name} "
                f"run from 0 to {len(self._is_special) - 1}. Was it made by another tokenizer?"
            )

    def decode(self, document: Document, token_ids: Int[np.ndarray, " T"]) -> Tokenized:
        """Returns the document with these tokens, and with the text that they spell."""
        pieces = self._token_bytes[token_ids].tolist()
        content = b"".join(pieces)
        if content.isascii():
            text = content.decode()
        else:
            pieces = list(map(codecs.getincrementaldecoder("utf-8")("replace").decode, pieces))
            text = "".join(pieces)
        lengths = np.fromiter(map(len, pieces), np.int32, len(pieces))
        return Tokenized(dataclasses.replace(document, text=text, token_ids=None), token_ids, lengths, True)

    def _from_ids(self, document: Document) -> Tokenized:
        token_ids = np.asarray(document.token_ids)
        self.check_ids(token_ids, document.origin)
        return self.decode(document, token_ids[self.is_content(token_ids)].astype(np.int32))

    @functools.cached_property
    def _padding_ids(self) -> list[int]:
        """Some tokenizers have a padding token, and do not declare it."""
        added = self._tokenizer.get_added_vocab()
        ids = {self._tokenizer.pad_token_id, *(added[name] for name in added.keys() & _PADDING_NAMES)}
        return sorted(ids - {None, self._tokenizer.eos_token_id})

    @functools.cached_property
    def _is_special(self) -> Bool[np.ndarray, " vocabulary"]:
        return np.isin(np.arange(len(self._tokenizer)), self._tokenizer.all_special_ids)

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        """Each token is decoded after a word, since a token that is decoded alone may lose its space."""
        ids = list(range(len(self._tokenizer)))
        word = tokenize(self._tokenizer, ["a"])["input_ids"][0]
        sequences = [word, *([*word, token] for token in ids)]
        alone, *texts = self._tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        names = self._tokenizer.convert_ids_to_tokens(ids)
        pieces = [_bytes_of(text.removeprefix(alone), name) for text, name in zip(texts, names, strict=True)]
        return np.array(pieces, object)


def _bytes_of(text: str, name: str) -> bytes:
    """A token that holds part of a character has no text, but its name in the vocabulary gives its bytes."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        if byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(byte[1])
        if set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()


def _kind_of(document: Document) -> tuple[bool, bool]:
    return document.token_ids is None, document.is_chat


def _next_documents(documents: Iterator[Document]) -> list[Document]:
    """Takes enough text to keep the tokenizer's threads busy."""
    some = []
    characters = 0
    for document in itertools.islice(documents, _DOCUMENTS_PER_CALL):
        some.append(document)
        characters += len(document.text)
        if characters >= _CHARACTERS_PER_CALL:
            break
    return some
