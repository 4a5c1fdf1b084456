"""Activations computed on demand by the model."""

import abc
import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int, UInt64

from bsf_jax import left_out
from bsf_jax.data.capture import PassOutput, pack_for, run_passes, start_copying
from bsf_jax.data.corpus import Corpus
from bsf_jax.data.hashes import NOTHING
from bsf_jax.data.models import site_of
from bsf_jax.data.sample import Sample, Sampler
from bsf_jax.data.text_files import files_of_first_release
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.documents import pack, unpack
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.text import Document, find_text_files
from bsf_jax.formats.windows import ranges
from bsf_jax.lm import LanguageModel

_log = logging.getLogger(__name__)
MAX_TOKENS = 2**32


class Stream(abc.ABC):
    """The rows that a harvest of the same input would store, with no activations on disk."""

    stamp = ""  # if not empty, it changes whenever the documents may have
    omissions: Sequence[left_out.Omission] = ()

    def __init__(self, model: LanguageModel, layer: int, site: str, corpus: Corpus, digest: str):
        self.model = model
        self.layout = corpus.layout
        self._token_ids = corpus.token_ids
        where = site_of(model, layer, corpus.layout.context_length, site)
        self.contents = store.Contents(where, model.width, len(corpus.token_ids), digest, model.dtype)

    @abc.abstractmethod
    def documents(self) -> Iterator[Document]:
        """Yields the documents in the order of their ids."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""

    @abc.abstractmethod
    def _run(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> Iterable[PassOutput]: ...

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them."""
        documents = list(self.documents())
        return (pack(documents[i]) for i in ids)

    def as_first_released(self) -> Self:
        """Returns the stream that the first release made of the same input. It drew its samples in another way."""
        return self

    def resuming(self, token_digest: str | None) -> Self:
        """Returns the stream with which to go on with a job whose tokens had this digest."""
        if token_digest in (None, self.contents.token_digest):
            return self
        with contextlib.suppress(BsfError):  # that release could not read this input, so the job is not one of its
            released = self.as_first_released()
            if released.contents.token_digest == token_digest:
                _log.info("This job began in the first release, and keeps the files and the sample that it had.")
                return released
        return self

    def report_omissions(self) -> None:
        """Says what the input holds that the stream does not."""
        for omission in self.omissions:
            left_out.report(*dataclasses.astuple(omission))

    def at(self, layer: int) -> Self:
        """Returns a stream of the same input, at another layer."""
        self.model.check_site(layer, 1)
        other = copy.copy(self)
        site = site_of(self.model, layer, self.layout.context_length, self.contents.site.kind)
        other.contents = dataclasses.replace(self.contents, site=site)
        return other

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """Returns the `activations` or `token_ids` of some windows, in the order given."""
        if name == "token_ids":
            return self._token_ids[ranges(self.layout.window_edges[windows], self.layout.window_edges[windows + 1])]
        return self.start_capture(windows, [self.contents.site.layer])()[0]

    def start_capture(
        self, windows: Int[np.ndarray, " n"], layers: Sequence[int]
    ) -> Callable[[], list[Float[np.ndarray, "N d"]]]:
        """Starts the model on some windows. The function that it returns waits for each layer's activations."""
        count = int(self.layout.lengths_of(windows).sum())
        return start_copying(self.model, self._run(windows, layers), count, layers)


class TextStream(Stream):
    """The activations of a random sample of some text, or of all of it if it has no more than `max_tokens`.

    Args:
        model: The model, from `lm.load`.
        layer: The layer to read, counted from zero.
        text: Files, folders or globs.
        max_tokens: The most tokens to take.
        context_length: The positions in a window, BOS included.
        text_field: The field of a record that holds its text.
        trained_on: The sorted hashes of documents to skip.
        site: `residual`, `mlp` or `attention`.
    """

    def __init__(
        self,
        model: LanguageModel,
        layer: int,
        text: Sequence[PathLike],
        max_tokens: int,
        context_length: int = 128,
        text_field: str = "text",
        trained_on: UInt64[np.ndarray, " n"] = NOTHING,
        site: str = "residual",
    ):
        check_count(max_tokens)
        if context_length < 2:
            raise BsfError(f"The context length must be at least 2, for BOS and one token, not {context_length}.")
        model.check_site(layer, context_length, site)
        self._sampler = Sampler(find_text_files(text), text_field, model.repository)
        self._text = text
        self._text_field = text_field
        self._max_tokens = max_tokens
        self._take(self._sampler.draw(max_tokens, trained_on), model, layer, site, context_length)

    def as_first_released(self) -> Self:
        """Returns the stream with the files and the sample that version 0.1 took."""
        other = copy.copy(self)
        sampler = Sampler(files_of_first_release(self._text), self._text_field, self.model.repository)
        sample = sampler.draw(self._max_tokens, in_turn=True)
        other._take(sample, self.model, self.contents.site.layer, self.contents.site.kind, self.layout.context_length)
        return other

    def documents(self) -> Iterator[Document]:
        """Yields the documents in the order of their ids."""
        packed = self.packed_documents(np.arange(self.layout.document_ids.max() + 1))
        return (unpack(each).document for each in packed)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them."""
        return self._sample.packed_documents(ids)

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return self._sampler.tokenizer.vocabulary()

    def _take(self, sample: Sample, model: LanguageModel, layer: int, site: str, context_length: int) -> None:
        super().__init__(model, layer, site, sample.corpus(context_length), sample.digest)
        self._sample = sample
        self.stamp = sample.stamp
        self.omissions = sample.omissions

    def _run(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> Iterable[PassOutput]:
        token_ids = self.read(windows, "token_ids")
        lengths = self.layout.lengths_of(windows)
        passes = pack_for(self.model, token_ids, lengths, self.layout.context_length)
        return run_passes(self.model, passes, layers, self.contents.site.kind)


def check_count(max_tokens: int) -> None:
    """Raises a `BsfError` unless a stream can have this many tokens."""
    if not 0 < max_tokens <= MAX_TOKENS:
        raise BsfError(f"A harvest or stream takes from 1 to {MAX_TOKENS:,} tokens, not {max_tokens:,}.")
