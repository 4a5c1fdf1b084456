"""Users' arrays that come with token ids, read as a store is: as documents, with their text."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.corpus.hashes import hash_of
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents
from bsf_jax.formats.documents import Document
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.formats.store import Contents
from bsf_jax.formats.windows import Layout, edges_of, ranges, runs_of

if TYPE_CHECKING:
    from bsf_jax.corpus.tokenizer import Tokenized, Tokenizer
    from bsf_jax.data.sources import ArraySource
    from bsf_jax.lm.repository import Repository


class _Span(NamedTuple):
    """The rows of one document."""

    file: int
    start: int  # in that file's rows
    token_ids: Int[np.ndarray, " tokens"]


class TokenArrays:
    """Each sequence is a document of one window, in the order of the files. Delimiters and padding get no row.

    An array of shape [N, d] does not say where its sequences end. It is cut before every opening token, and into
    windows of the site's context length.

    Args:
        source: The files. Each must have token ids.
        site: Where the activations were taken.
        repository: The files of the site's model. Only its config and its tokenizer are read.
        tokenizer: That tokenizer.
        delimiters: The tokens around a window at the site.
    """

    def __init__(
        self,
        source: "ArraySource",
        site: Site,
        repository: "Repository",
        tokenizer: "Tokenizer",
        delimiters: Delimiters,
    ):
        arrays = source.arrays
        self.source = source
        self._arrays = arrays
        self._tokenizer = tokenizer
        self._delimiters = delimiters
        context_length = site.context_length
        added = delimiters.positions
        if arrays.sequence_length:  # the sequences may have no delimiters, so there must be room for them
            longest = getattr(repository.config.get_text_config(), "max_position_embeddings", None)
            context_length = arrays.sequence_length + added
            context_length = min(context_length, longest or context_length)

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

        self.layout = self._lay_out(context_length)
        digest = hashlib.sha256(source.identity["checksum"].encode())
        for array in (self._starts, self._edges, self._token_ids):
            digest.update(array.data)
        site = dataclasses.replace(site, context_length=context_length)
        self.contents = Contents(site, arrays.width, len(self._token_ids), digest.hexdigest()[:16], site.compute_dtype)

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """Returns the `activations` or `token_ids` of some windows, in the order given."""
        if name == "token_ids":
            return self._token_ids[ranges(self._edges[windows], self._edges[windows + 1])]
        starts = self._starts[windows]
        return self._arrays.read_ranges(starts, starts + self.layout.lengths_of(windows))

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them. Their text is decoded from their ids."""
        for document in ids:
            decoded = self._decode(int(document))
            yield documents.pack(decoded.document, decoded.token_lengths)

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return self._tokenizer.vocabulary()

    def _spans(self, file: int, most_tokens: int) -> Iterator[_Span]:
        token_ids, is_token = self._arrays.token_ids(file)
        self._tokenizer.check_ids(token_ids[is_token], str(self._arrays.paths[file]))
        if token_ids.ndim == 2:
            starts = np.arange(0, token_ids.size, token_ids.shape[1])
        else:
            starts = np.union1d([0], np.flatnonzero(np.isin(token_ids, self._delimiters.opening[:1])))
        token_ids = token_ids.ravel().astype(np.int32)
        has_mask = not is_token.all()
        is_token = is_token.ravel()
        for start, stop in zip(starts, [*starts[1:], len(token_ids)], strict=True):
            unmasked = start + np.flatnonzero(is_token[start:stop])
            for places in self._tokenizer.documents_in(token_ids[unmasked], has_mask):
                for run in runs_of(unmasked[places]):  # the mask may split a document
                    for rows in np.split(run, range(most_tokens, len(run), most_tokens)):
                        if len(rows):
                            yield _Span(file, int(rows[0]), token_ids[rows])

    def _decode(self, document: int) -> "Tokenized":
        file = self._files[document]
        origin = f"{self._arrays.paths[file].name}, row {self._starts[document] - self._arrays.file_edges[file]}"
        token_ids = self._token_ids[self._edges[document] : self._edges[document + 1]]
        return self._tokenizer.decode(Document("", origin, {}), token_ids)

    def _lay_out(self, context_length: int) -> Layout:
        """Hashes the documents as tokenized text is hashed, so that they are recognised when they come as text."""
        ids = np.arange(len(self._starts))
        hashes = []
        marks = []
        for document in tqdm(ids, desc="Reading the token ids", unit="sequence", delay=2, leave=False):
            decoded = self._decode(int(document))
            hashes.append(hash_of(decoded.token_ids.tobytes()))
            marks.append(self._tokenizer.marks(decoded))
        mark_owners = ids.repeat([len(each) for each in marks])
        return Layout(
            document_ids=ids,
            document_hashes=np.array(hashes, np.uint64),
            document_edges=self._edges,
            context_length=context_length,
            marks=np.concatenate(marks),
            mark_owners=mark_owners,
            added_positions=self._delimiters.positions,
        )
