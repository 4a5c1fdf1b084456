"""Turns documents into token ids, and says which characters of the text each token spells."""

import codecs
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers
from jaxtyping import Bool, Int, UInt64
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bsf_jax.corpus.chat import render_chat
from bsf_jax.corpus.hashes import hash_of, span_hashes
from bsf_jax.corpus.special_tokens import SpecialTokens
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document
from bsf_jax.formats.spelling import lengths_from_offsets
from bsf_jax.lm.repository import Repository
from bsf_jax.readers.conversations import Messages

_CHARACTERS_PER_CALL = 2**20
_DOCUMENTS_PER_CALL = 4096
_FILES = ("tokenizer*", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken")
# A byte-level vocabulary writes each byte as a printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenized(NamedTuple):
    """A document with its tokens."""

    document: Document  # it has text, even if it came as ids
    token_ids: Int[np.ndarray, " tokens"]
    token_lengths: Int[np.ndarray, " tokens"] | None  # in characters of the text; None if the tokenizer has no offsets
    came_as_ids: bool = False


class Tokenizer:
    """A model's tokenizer. It reads text as transformers does, and so a special token that a text spells is one."""

    def __init__(self, repository: Repository):
        self.special = SpecialTokens(repository)
        self._repository = repository
        self._tokenizer = repository.tokenizer

    def digest(self) -> str:
        """Returns a digest of all that decides the tokens of a text or a conversation."""
        tokenizer = self._tokenizer
        roles = tokenizer.special_tokens_map, self.special.delimiters, self.special.separators
        about = type(self).__name__, roles, tokenizer.chat_template
        digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
        if tokenizer.is_fast:  # it describes itself whole, so an upgrade that changes no token changes no digest
            pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
            digest.update(json.dumps(pipeline).encode())
        else:
            digest.update(f"{type(tokenizer).__name__} {transformers.__version__}".encode())
            for path in sorted({path for pattern in _FILES for path in self._repository.folder.glob(pattern)}):
                digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()

    def render_chat(self, messages: Messages, /, **variables: Any) -> str:
        """Returns the text of a whole conversation."""
        return render_chat(self._repository, messages, **variables)

    def count_tokens(self, text: str) -> int:
        """Returns how many tokens a text has."""
        return len(self._call([text])["input_ids"][0])

    def tokenize(self, documents: Iterable[Document]) -> Iterator[Tokenized]:
        """Yields the documents in order. Those that are already tokenized are checked against the vocabulary."""
        for is_text, alike in itertools.groupby(documents, lambda document: document.token_ids is None):
            if not is_text:
                yield from map(self._from_ids, alike)
                continue
            while some := _next_documents(alike):
                yield from self._from_texts(some)

    def count_special(self, token_ids: Int[np.ndarray, " T"]) -> int:
        """Returns how many of the ids are special tokens. The token for unknown characters does not count."""
        return int(np.sum(self._is_marker[token_ids]))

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
        elif tokenized.document.is_chat:  # version 0.1 knew a chat only by this text, which has no BOS
            contents.add(text)
        contents.add(b"words" + b"".join(text.split()))
        # Rows of ids often hold several documents, with EOS between them.
        openings = np.append(0, is_ordinary.cumsum()[~is_ordinary])
        return np.union1d(np.array(list(map(hash_of, contents)), np.uint64), span_hashes(ordinary, openings))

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

    def _call(self, texts: list[str], **options: Any) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _from_texts(self, documents: list[Document], **options: Any) -> Iterator[Tokenized]:
        """Leaves out any delimiters that a text starts or ends with, from both its tokens and its text."""
        has_offsets = self._tokenizer.is_fast
        found = self._call([document.text for document in documents], return_offsets_mapping=has_offsets, **options)
        for i, document in enumerate(documents):
            token_ids = np.array(found["input_ids"][i], np.int32)
            inner = self.special.between_delimiters(token_ids)
            lengths = None
            if has_offsets:
                offsets = found["offset_mapping"][i]
                start = offsets[inner.start - 1][1] if inner.start else 0
                stop = offsets[inner.stop][0] if inner.stop < len(offsets) else len(document.text)
                document = dataclasses.replace(document, text=document.text[start:stop])
                lengths = lengths_from_offsets(offsets[inner], start, len(document.text))
            yield Tokenized(document, token_ids[inner], lengths)

    def _from_ids(self, document: Document) -> Tokenized:
        token_ids = np.asarray(document.token_ids)
        self.check_ids(token_ids, document.origin)
        return self.decode(document, token_ids[self.special.between_delimiters(token_ids)].astype(np.int32))

    @functools.cached_property
    def _is_marker(self) -> Bool[np.ndarray, " vocabulary"]:
        """Unlike `_is_special`, it includes tokens that have no declared role, such as those that open a turn."""
        added = self._tokenizer.added_tokens_decoder
        ids = {token for token, about in added.items() if about.special} - {self._tokenizer.unk_token_id}
        return np.isin(np.arange(len(self._tokenizer)), list(ids))

    @functools.cached_property
    def _is_special(self) -> Bool[np.ndarray, " vocabulary"]:
        return np.isin(np.arange(len(self._tokenizer)), self._tokenizer.all_special_ids)

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        """Each token is decoded after a word, since a token that is decoded alone may lose its space."""
        ids = list(range(len(self._tokenizer)))
        word = self._call(["a"])["input_ids"][0]
        sequences = [word, *([*word, token] for token in ids)]
        alone, *texts = self._tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        names = self._tokenizer.convert_ids_to_tokens(ids)
        pieces = [_bytes_of(text.removeprefix(alone), name) for text, name in zip(texts, names, strict=True)]
        return np.array(pieces, object)


@functools.lru_cache(maxsize=1)
def tokenizer_of(repository: Repository) -> Tokenizer:
    """Returns a model's tokenizer. The last one is kept, since its vocabulary takes seconds to decode."""
    return Tokenizer(repository)


def _bytes_of(text: str, name: str) -> bytes:
    """A token that holds part of a character has no text, but its name in the vocabulary gives its bytes."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        if byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(byte[1])
        if set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
    return text.encode()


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
