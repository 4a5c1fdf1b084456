"""Activations computed on demand by the model."""

import abc
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int, UInt64

from bsf_jax import left_out
from bsf_jax.config import check_count
from bsf_jax.corpus.earlier_releases import earlier_sample
from bsf_jax.corpus.hashes import NOTHING
from bsf_jax.corpus.sample import Sample, Sampler
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.token_ids import Corpus
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.data.capture import PassOutput, pack_for, run_passes, start_copying
from bsf_jax.data.models import site_of
from bsf_jax.data.passes import Pass
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.documents import Document, pack, unpack
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.site import UNRECORDED, KnownDelimiters, Site, delimiters_in
from bsf_jax.formats.windows import ranges
from bsf_jax.lm import LanguageModel
from bsf_jax.readers.text import find_text_files

_log = logging.getLogger(__name__)


class Stream(abc.ABC):
    """The rows that a harvest of the same input would store, with no activations on disk."""

    stamp = ""  # if not empty, it changes whenever the documents may have
    omissions: Sequence[left_out.Omission] = ()

    def __init__(self, model: LanguageModel, site: Site, corpus: Corpus, digest: str):
        self.model = model
        self.layout = corpus.layout
        self._token_ids = corpus.token_ids
        self.contents = store.Contents(site, model.width, len(corpus.token_ids), digest, model.dtype)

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

    def resuming(self, before: Mapping[str, Any]) -> Self:
        """Returns the stream with which to go on with a job. `before` is what the job recorded of its data, if any."""
        return self

    def report_omissions(self) -> None:
        """Says what the input holds that the stream does not."""
        for omission in self.omissions:
            left_out.report(*dataclasses.astuple(omission))

    def at(self, layer: int) -> Self:
        """Returns a stream of the same input, at another layer."""
        self.model.check_site(layer, 1)
        other = copy.copy(self)
        site = dataclasses.replace(self.contents.site, layer=layer, fingerprint=self.model.fingerprint(layer))
        other.contents = dataclasses.replace(self.contents, site=site)
        return other

    def through(self, model: LanguageModel) -> Self:
        """Returns a stream of the same input, through the same model in another type."""
        other = copy.copy(self)
        other.model = model
        site = dataclasses.replace(self.contents.site, compute_dtype=model.dtype)
        other.contents = dataclasses.replace(self.contents, site=site, compute_dtype=model.dtype)
        return other

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """Returns the `activations` or `token_ids` of some windows, in the order given."""
        if name == "token_ids":
            return self._token_ids[ranges(self.layout.window_edges[windows], self.layout.window_edges[windows + 1])]
        return self.start_capture(windows, [self.contents.site.layer])()[0]

    def passes_of(self, windows: Int[np.ndarray, " n"]) -> list[Pass]:
        """Returns the passes in which this host runs some windows of text through the model."""
        token_ids = self.read(windows, "token_ids")
        return pack_for(self.model, self.contents.site, token_ids, self.layout.lengths_of(windows))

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
        context_length: The positions in a window, with its delimiters.
        text_field: The field of a record that holds its text.
        trained_on: The sorted hashes of documents to skip.
        site: `residual`, `mlp` or `attention`.
        delimiters: Those of the site of earlier work, if the windows must be as they were in that.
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
        delimiters: KnownDelimiters = None,
    ):
        check_count(max_tokens)
        model.check_site(layer, context_length, site)
        delimiters = delimiters or delimiters_of(model.repository)
        added = delimiters_of(model.repository, delimiters).positions
        if context_length <= added:
            raise BsfError(
                f"The context length must be at least {added + 1}, for a window's delimiters and one token, "
                f"not {context_length}."
            )
        self._tokenizer = Tokenizer(model.repository)
        self._text = text
        self._text_field = text_field
        self._max_tokens = max_tokens
        sampler = Sampler(TextFiles(find_text_files(text), text_field, self._tokenizer))
        sample = sampler.draw(max_tokens, trained_on)
        where = site_of(model, layer, context_length, site)
        self._take(sample, model, dataclasses.replace(where, delimiters=delimiters))

    def resuming(self, before: Mapping[str, Any]) -> Self:
        """Returns the stream with the job's own delimiters and, if an earlier version began it, with its own sample."""
        if "token_digest" not in before:
            return self
        site = dataclasses.replace(self.contents.site, delimiters=delimiters_in(before))
        sample = self._sample
        if sample.digest != before["token_digest"] and site.delimiters == UNRECORDED:
            repository, digest = self.model.repository, before["token_digest"]
            sample = earlier_sample(self._text, self._text_field, repository, self._max_tokens, digest) or sample
        if sample is self._sample and site == self.contents.site:
            return self
        other = copy.copy(self)
        other._take(sample, self.model, site)
        return other

    def report_omissions(self) -> None:
        """Says what the input holds that the stream does not, and how many special tokens its plain text spells."""
        super().report_omissions()
        if count := self._sample.special_tokens:
            _log.info(f"The text spells {count:,} special tokens. The model reads them as such, as in transformers.")

    def documents(self) -> Iterator[Document]:
        """Yields the documents in the order of their ids."""
        packed = self.packed_documents(np.arange(self.layout.document_ids.max() + 1))
        return (unpack(each).document for each in packed)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them."""
        return self._sample.packed_documents(ids)

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return self._tokenizer.vocabulary()

    def _take(self, sample: Sample, model: LanguageModel, site: Site) -> None:
        super().__init__(model, site, sample.corpus(site.context_length, site.added_positions), sample.digest)
        self._sample = sample
        self.stamp = sample.stamp
        self.omissions = sample.omissions

    def _run(self, windows: Int[np.ndarray, " n"], layers: Sequence[int]) -> Iterable[PassOutput]:
        return run_passes(self.model, self.passes_of(windows), layers, self.contents.site.kind)
