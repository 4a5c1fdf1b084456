"""Activations that the model computes when they are read."""

import abc
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Int, UInt64

from bsf_jax import left_out
from bsf_jax.config import check_count
from bsf_jax.corpus.earlier_releases import earlier_sample
from bsf_jax.corpus.hashes import NOTHING
from bsf_jax.corpus.sample import Sample, Sampler
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.token_ids import IdsOnDisk
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.data.capture import Captured, pack_for, run_passes, start_copying
from bsf_jax.data.models import site_of
from bsf_jax.data.passes import Pass
from bsf_jax.data.sources import Chunks, Rows, TextSource
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.site import UNRECORDED, KnownDelimiters, Site, delimiters_in
from bsf_jax.formats.store import DTYPE, Contents
from bsf_jax.formats.windows import Layout, ranges
from bsf_jax.lm import LanguageModel
from bsf_jax.readers.text import find_text_files

_log = logging.getLogger(__name__)


class Stream(TextSource):
    """The rows that a harvest of the same input would store, with no activations on disk."""

    stamp = ""  # if not empty, it changes whenever the documents may have

    def __init__(
        self,
        model: LanguageModel,
        site: Site,
        token_ids: Int[np.ndarray, " N"] | IdsOnDisk,
        layout: Layout,
        digest: str,
    ):
        super().__init__(Contents(site, model.width, len(token_ids), digest), layout)
        self.model: LanguageModel = model
        self._token_ids = token_ids

    def at(self, layer: int, site: str) -> Self:
        self.model.check_site(layer, 1, site)
        return self._with(self.model, layer=layer, kind=site, fingerprint=self.model.fingerprint(layer))

    def in_float32(self) -> Self:
        """Returns a stream of the same tokens, through the same model in float32."""
        return self._with(type(self.model)(self.model.repository, "float32"), compute_dtype="float32")

    def read(self, chunks: Chunks, name: str = "activations") -> np.ndarray:
        if name == "token_ids":
            return self._token_ids[ranges(self.chunk_edges[chunks], self.chunk_edges[chunks + 1])]
        return self.start_capture(chunks, [self.site])()[0]

    def buffer_reader(self, sources: Sequence[Self]) -> Callable[[Chunks], list[Rows]]:
        return lambda windows: self.start_capture(windows, [source.site for source in sources])()

    def start_capture(self, windows: Chunks, sites: Sequence[Site]) -> Callable[[], list[Rows]]:
        """Starts the model on some windows. The function that it returns waits for each site's activations."""
        shape = (self.layout.lengths_of(windows).sum(), self.width)
        return start_copying(self._run(windows, sites), [np.empty(shape, DTYPE) for _ in sites])

    @abc.abstractmethod
    def _run(self, windows: Chunks, sites: Sequence[Site]) -> Iterable[list[Captured]]: ...

    def _with(self, model: LanguageModel, **changes: Any) -> Self:
        """Returns a stream of the same tokens, through this model, and with these changes to its site."""
        other = copy.copy(self)
        site = dataclasses.replace(self.site, **changes)
        Stream.__init__(other, model, site, self._token_ids, self.layout, self.contents.token_digest)
        return other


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
        self._earlier_sample = functools.partial(earlier_sample, text, text_field, model.repository, max_tokens)
        sample = Sampler(TextFiles(find_text_files(text), text_field, self._tokenizer)).draw(max_tokens, trained_on)
        where = site_of(model, layer, context_length, site)
        self._take(sample, model, dataclasses.replace(where, delimiters=delimiters))

    def resuming(self, before: Mapping[str, Any]) -> Self:
        """Returns the stream with the job's own delimiters and, if an earlier version began it, with its own sample."""
        if "token_digest" not in before:
            return self
        site = dataclasses.replace(self.site, delimiters=delimiters_in(before))
        sample = self._sample
        if sample.digest != before["token_digest"] and site.delimiters == UNRECORDED:
            sample = self._earlier_sample(before["token_digest"]) or sample
        if sample is self._sample and site == self.site:
            return self
        other = copy.copy(self)
        other._take(sample, self.model, site)
        return other

    def report_omissions(self) -> None:
        """Says what the input holds that the stream does not, and how many special tokens its plain text spells."""
        for omission in self.omissions:
            left_out.report(*dataclasses.astuple(omission))
        if count := self._sample.special_tokens:
            _log.info(f"The text spells {count:,} special tokens. The model reads them as such, as in transformers.")

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        return self._sample.packed_documents(ids)

    def vocabulary(self) -> list[str]:
        return self._tokenizer.vocabulary()

    def passes_of(self, windows: Chunks) -> list[Pass]:
        """Returns the passes in which this host runs some windows through the model."""
        return pack_for(self.model, self.site, self.read(windows, "token_ids"), self.layout.lengths_of(windows))

    def _take(self, sample: Sample, model: LanguageModel, site: Site) -> None:
        layout = sample.layout(site.context_length, site.added_positions)
        super().__init__(model, site, sample.token_ids(), layout, sample.digest)
        self._sample = sample
        self.stamp = sample.stamp
        self.omissions = sample.omissions

    def _run(self, windows: Chunks, sites: Sequence[Site]) -> Iterable[list[Captured]]:
        return run_passes(self.model, self.passes_of(windows), sites)
