"""Users' arrays that come with token ids, read as a store is: as documents, with their text."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64
from ml_collections import ConfigDict
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.corpus.earlier_releases import EarlierTokenizer
from bsf_jax.corpus.hashes import hash_of
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.tokenizer import Tokenized, Tokenizer
from bsf_jax.data.sources import Chunks, Source, TextSource
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document, pack
from bsf_jax.formats.site import UNRECORDED, Delimiters, Site
from bsf_jax.formats.store import Contents
from bsf_jax.formats.windows import Layout, edges_of, ranges, runs_of
from bsf_jax.lm.repository import Repository
from bsf_jax.readers.arrays import Arrays

_log = logging.getLogger(__name__)


class _Span(NamedTuple):
    """The rows of one document."""

    file: int
    start: int  # in that file's rows
    token_ids: Int[np.ndarray, " tokens"]


class TokenArrays(TextSource):
    """Each sequence is a document of one window, in the order of the files. Delimiters and padding get no row.

    An array of shape [N, d] does not say where its sequences end. It is cut before every opening token, and into
    windows of `data.context_length`.

    Args:
        source: The files. Each must have token ids.
        site: Where the activations were taken.
        data: The section of a config that names the site's model. Only its config and its tokenizer are read.
    """

    def __init__(self, source: Source, site: Site, data: ConfigDict):
        assert source.arrays
        self.arrays: Arrays = source.arrays
        self.checksums = source.checksums
        arrays = self.arrays
        repository = Repository(data.model, data.revision or None, data.trust_remote_code)
        config = repository.config.get_text_config()
        if arrays.width != config.hidden_size or site.layer >= config.num_hidden_layers:
            raise BsfError(
                f"The arrays have width {arrays.width} and are said to be of layer {site.layer}, but {data.model} has "
                f"width {config.hidden_size} and layers 0 to {config.num_hidden_layers - 1}."
            )
        self._tokenizer = (EarlierTokenizer if site.delimiters == UNRECORDED else Tokenizer)(repository)
        self._delimiters = delimiters_of(repository, site.delimiters)
        if site.delimiters != UNRECORDED:
            if arrays.sequence_length:  # the sequences show what the model read
                self._delimiters = self._delimiters_in_sequences()
            site = dataclasses.replace(site, delimiters=self._delimiters)

        added = self._delimiters.positions
        context_length = data.context_length
        if arrays.sequence_length:  # the sequences may have no delimiters, so there must be room for them
            context_length = arrays.sequence_length + added
            context_length = min(context_length, getattr(config, "max_position_embeddings", None) or context_length)
        spans = [span for file in range(len(arrays.paths)) for span in self._spans(file, context_length - added)]
        if not spans:
            raise BsfError(f"The token ids of {arrays.paths[0]} are all delimiters or padding.")
        self._files = np.array([span.file for span in spans])
        self._starts = arrays.file_edges[self._files] + [span.start for span in spans]
        self._token_ids = np.concatenate([span.token_ids for span in spans])
        self._edges = edges_of(np.array([len(span.token_ids) for span in spans]))
        left_out.report(arrays.file_edges[-1] - self._edges[-1], "row", "a delimiter such as BOS, or padding")
        if arrays.sequence_length:
            context_length = int(np.diff(self._edges).max()) + added

        digest = hashlib.sha256(source.identity["checksum"].encode())
        for array in (self._starts, self._edges, self._token_ids):
            digest.update(array.data)
        site = dataclasses.replace(site, context_length=context_length)
        contents = Contents(site, arrays.width, len(self._token_ids), digest.hexdigest()[:16])
        super().__init__(contents, self._lay_out(context_length))

    def read(self, chunks: Chunks, name: str = "activations") -> np.ndarray:
        if name == "token_ids":
            return self._token_ids[ranges(self._edges[chunks], self._edges[chunks + 1])]
        starts = self._starts[chunks]
        return self.arrays.read_ranges(starts, starts + self.layout.lengths_of(chunks))

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Their text is decoded from their token ids."""
        return (pack(decoded.document, decoded.token_lengths) for decoded in map(self._decode, ids))

    def vocabulary(self) -> list[str]:
        return self._tokenizer.vocabulary()

    def chunk_hashes(self) -> UInt64[np.ndarray, " chunks"]:
        return self.layout.document_hashes.repeat(np.diff(self.layout.first_windows()))

    def _delimiters_in_sequences(self) -> Delimiters:
        special = self._tokenizer.special
        token_ids, is_token = self.arrays.token_ids(0)
        delimiters = special.delimiters_around([ids[mask] for ids, mask in zip(token_ids, is_token, strict=True)])
        if delimiters != special.delimiters:
            _log.info("The sequences lack the model's usual delimiters, such as BOS. So the model is run without them.")
        return delimiters

    def _spans(self, file: int, most_tokens: int) -> Iterator[_Span]:
        token_ids, is_token = self.arrays.token_ids(file)
        self._tokenizer.check_ids(token_ids[is_token], str(self.arrays.paths[file]))
        if token_ids.ndim == 2:
            starts = np.arange(0, token_ids.size, token_ids.shape[1])
        else:
            starts = np.union1d([0], np.flatnonzero(np.isin(token_ids, self._delimiters.opening[:1])))
        token_ids = token_ids.ravel().astype(np.int32)
        has_mask = not is_token.all()
        is_token = is_token.ravel()
        for start, stop in zip(starts, [*starts[1:], len(token_ids)], strict=True):
            unmasked = start + np.flatnonzero(is_token[start:stop])
            for indices in self._tokenizer.special.documents_in(token_ids[unmasked], has_mask):
                for run in runs_of(unmasked[indices]):  # the mask may split a document
                    for rows in np.split(run, range(most_tokens, len(run), most_tokens)):
                        if len(rows):
                            yield _Span(file, int(rows[0]), token_ids[rows])

    def _decode(self, document: int | np.integer) -> Tokenized:
        file = self._files[document]
        origin = f"{self.arrays.paths[file].name}, row {self._starts[document] - self.arrays.file_edges[file]}"
        token_ids = self._token_ids[self._edges[document] : self._edges[document + 1]]
        return self._tokenizer.decode(Document("", origin, {}), token_ids)

    def _lay_out(self, context_length: int) -> Layout:
        """Hashes the documents as tokenized text is hashed, so that they are recognised when they come as text."""
        ids = np.arange(len(self._starts))
        hashes = []
        marks = []
        for decoded in map(
            self._decode, tqdm(ids, desc="Reading the token ids", unit="sequence", delay=2, leave=False)
        ):
            hashes.append(hash_of(decoded.token_ids.tobytes()))
            marks.append(self._tokenizer.marks(decoded))
        return Layout(
            document_ids=ids,
            document_hashes=np.array(hashes, np.uint64),
            document_edges=self._edges,
            context_length=context_length,
            marks=np.concatenate(marks),
            mark_owners=ids.repeat([len(each) for each in marks]),
            added_positions=self._delimiters.positions,
        )
