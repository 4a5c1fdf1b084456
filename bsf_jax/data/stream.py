"""Activations computed on demand by the model."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.data.capture import Piece, gather, run_windows
from bsf_jax.data.chat import render_chat
from bsf_jax.data.corpus import Corpus, tokenize
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.site import Site
from bsf_jax.formats.text import Document, find_text_files, read_documents
from bsf_jax.formats.windows import ranges
from bsf_jax.lm import LanguageModel

MAX_TOKENS = 2**32  # their ids are held in memory


class Stream(abc.ABC):
    """The rows that a harvest of the same input would store, with nothing on disk."""

    def __init__(self, model: LanguageModel, layer: int, corpus: Corpus, digest: str):
        self.model, self.layout, self._token_ids = model, corpus.layout, corpus.token_ids
        site = Site(model.repository.name, model.repository.revision, layer, corpus.layout.context_length)
        self.contents = store.Contents(site, model.width, len(corpus.token_ids), digest, model.dtype)

    @abc.abstractmethod
    def documents(self) -> Iterator[Document]: ...

    @abc.abstractmethod
    def vocabulary(self) -> list[str]: ...

    @abc.abstractmethod
    def _run(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> Iterable[Piece]: ...

    def at(self, layer: int) -> Self:
        """The same input, at another layer."""
        other, site = copy.copy(self), dataclasses.replace(self.contents.site, layer=layer)
        self.model.check_site(layer, 1)
        other.contents = dataclasses.replace(self.contents, site=site)
        return other

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """The `activations` or `token_ids` of some windows, in the order given."""
        if name == "token_ids":
            return self._token_ids[ranges(self.layout.window_edges[windows], self.layout.window_edges[windows + 1])]
        return self.capture(windows, [self.contents.site.layer])[0]

    def capture(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> list[Float[np.ndarray, "N d"]]:
        return gather(self.model, self._run(windows, layers), int(self.layout.lengths_of(windows).sum()), layers)


class TextStream(Stream):
    def __init__(
        self,
        model: LanguageModel,
        layer: int,
        text: Sequence[PathLike],
        max_tokens: int,
        context_length: int = 128,
        text_field: str = "text",
    ):
        check_count(max_tokens)
        if context_length < 2:
            raise BsfError(f"The context length must be at least 2, for BOS and one token, not {context_length}.")
        model.check_site(layer, context_length)
        self._files, self._text_field, self._repository = find_text_files(text), text_field, model.repository
        corpus = tokenize(self.documents(), model.repository.tokenizer, max_tokens, context_length)
        super().__init__(model, layer, corpus, corpus.digest())

    def documents(self) -> Iterator[Document]:
        return read_documents(self._files, self._text_field, functools.partial(render_chat, self._repository))

    def vocabulary(self) -> list[str]:
        return vocabulary_of(self._repository.tokenizer)

    def _run(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> Iterable[Piece]:
        token_ids, lengths = self.read(windows, "token_ids"), self.layout.lengths_of(windows)
        return run_windows(self.model, token_ids, lengths, layers, self.layout.context_length)


def check_count(max_tokens: int) -> None:
    if not 0 < max_tokens <= MAX_TOKENS:
        raise BsfError(f"A harvest or stream takes from 1 to {MAX_TOKENS:,} tokens, not {max_tokens:,}.")


def vocabulary_of(tokenizer: Any) -> list[str]:
    return tokenizer.batch_decode([[i] for i in range(len(tokenizer))], clean_up_tokenization_spaces=False)
