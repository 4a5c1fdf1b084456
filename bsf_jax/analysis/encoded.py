"""Encoded text: a dictionary's codes beside the tokens that they stand for, indexed by block."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.geometry import Neighbours, nearest_blocks
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, store
from bsf_jax.formats.codes import DICTIONARY, NEIGHBOURS, CodesFolder, PackedCodes
from bsf_jax.formats.dictionary import HEADER
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.text import Document
from bsf_jax.formats.windows import edges_of

Residuals = Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "n d"]]

_LIMIT_VARIABLE = "BSF_CODES_GIB"
_DEFAULT_GIB = 2
# Beside its coordinates, an entry has its block, and 12 bytes while it is indexed. A row has its ids and its text.
_BYTES_PER_ENTRY = 16
_BYTES_PER_ROW = 96


class Firing(NamedTuple):
    """Where one block is active. Coordinates are those of its contribution, in its orthonormal basis."""

    rows: Int[np.ndarray, " n"]  # rising
    coordinates: Float[np.ndarray, "n b"]

    @property
    def norms(self) -> Float[np.ndarray, " n"]:
        return np.sqrt(np.einsum("nb,nb->n", self.coordinates, self.coordinates))

    def at(self, rows: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m b"]:
        """Zeros where it is not active."""
        if not len(self.rows):
            return np.zeros((len(rows), self.coordinates.shape[1]), np.float32)
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return self.coordinates[places] * (self.rows[places] == rows)[:, None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EncodedCorpus:
    dictionary: Dictionary
    codes: PackedCodes
    documents: Sequence[Document]
    vocabulary: Sequence[str]
    residuals: Residuals | None = None  # the raw activations of some rows, if they can be had
    run: Path | None = None  # the workdir that trained the dictionary
    groups: Int[np.ndarray, " documents"] | None = None  # of documents that a split keeps together; by default, copies
    samples: int = 200  # of `residuals`, that are worth taking for one mean
    spelling: Spelling | None = None  # by default, each token is spelled as in the vocabulary
    saved_neighbours: Neighbours | None = None  # of the blocks that are not empty

    def __repr__(self) -> str:
        return f"EncodedCorpus({self.num_tokens:,} tokens of {len(self.documents):,} documents, by {self.dictionary})"

    @property
    def num_tokens(self) -> int:
        return len(self.codes.kept)

    @property
    def num_blocks(self) -> int:
        return len(self.dictionary.frames)

    @functools.cached_property
    def uses(self) -> Int[np.ndarray, " G"]:
        return np.diff(self._by_block.indptr)

    def firing(self, block: int) -> Firing:
        if not 0 <= block < self.num_blocks:
            raise BsfError(f"There is no block {block}: they run from 0 to {self.num_blocks - 1}.")
        span = slice(*self._by_block.indptr[block : block + 2])
        coordinates = self.codes.coordinates.take(self._by_block.data[span], axis=0)
        return Firing(self._by_block.indices[span], coordinates @ self.dictionary.stretches[block])

    def neighbours(self, count: int, among: Int[np.ndarray, " n"]) -> Neighbours:
        """Returns what `nearest_blocks` does. It takes those that `bsf encode` saved, if they serve."""
        saved = self.saved_neighbours
        if saved and count <= saved.blocks.shape[1] and np.array_equal(among, np.flatnonzero(self.dictionary.sizes)):
            return Neighbours(saved.blocks[:, :count], saved.overlaps[:, :count])
        return nearest_blocks(self.dictionary, count, among)

    def in_first_half(self, seed: int = 0) -> Bool[np.ndarray, " N"]:
        """Splits the rows by document, at random."""
        groups, seen = self.groups, dict[str, int]()
        if groups is None:
            groups = np.array([seen.setdefault(each.text or each.origin, len(seen)) for each in self.documents])
        return (np.random.default_rng(seed).permutation(groups.max() + 1) % 2 == 0)[groups][self.codes.document_ids]

    def tokens(self, rows: Int[np.ndarray, " n"] | slice) -> list[str]:
        """Returns the text of some tokens. A character that is split among several goes with the last of them."""
        return self._spelling.at(rows)

    @property
    def labels(self) -> Spelling:
        """The spelling for tokens that are shown alone, where part of a character is shown as all of it."""
        return self._spelling.labels

    @functools.cached_property
    def text(self) -> tuple[str, Int[np.ndarray, " N+1"]]:
        """All the tokens, joined, and the characters at which each begins. A line end opens each document."""
        pieces = self.tokens(slice(None))
        for row in np.flatnonzero(np.diff(self.codes.document_ids, prepend=-1)):
            pieces[row] = "\n" + pieces[row]
        return "".join(pieces), edges_of(np.fromiter(map(len, pieces), int, len(pieces)))

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return self.spelling or Spelling(self.vocabulary, self.codes.token_ids)

    @functools.cached_property
    def _by_block(self) -> "scipy.sparse.csc_array":
        """Its values are the entries' places in `codes`."""
        codes, kind = self.codes, np.int32 if len(self.codes.blocks) < 2**31 else np.int64
        places = np.arange(len(codes.blocks), dtype=kind), codes.blocks, codes.edges.astype(kind)
        return scipy.sparse.csr_array(places, (self.num_tokens, self.num_blocks)).tocsc()


def load_codes(path: PathLike) -> EncodedCorpus:
    """Opens what `bsf encode` wrote. Raw activations come from the store that was encoded, if it is still there.

    Of codes that would take more than BSF_CODES_GIB of memory, it loads the first tokens, which are a fair sample.
    """
    folder = CodesFolder(to_path(path))
    if not folder.header["has_text"]:
        raise BsfError(f"{path} holds the codes of bare activations. Analyses need tokens: encode a store, or text.")
    dictionary = load_dictionary(folder.folder / DICTIONARY)
    limit = _memory_limit()
    bytes_per_entry = _BYTES_PER_ENTRY + 4 * dictionary.frames.shape[1]
    codes = folder.load(lambda rows, entries: rows * _BYTES_PER_ROW + entries * bytes_per_entry <= limit * 2**30)
    cause = f"the analysis uses a fair sample that fits in {limit:g} GiB of memory; {_LIMIT_VARIABLE} raises that limit"
    left_out.report(folder.header["tokens"] - len(codes.kept), "token", cause)
    stored = list(documents.read_all(folder.folder))
    vocabulary = folder.vocabulary()
    firsts = np.flatnonzero(np.diff(codes.document_ids, prepend=-1))
    texts = (stored[document] for document in codes.document_ids[firsts])
    spelling = Spelling.of(zip(texts, np.split(codes.token_ids, firsts[1:]), strict=True), vocabulary)
    plain = [each.document for each in stored]
    path = folder.folder / NEIGHBOURS
    saved = Neighbours(**files.read_tensors(path, *Neighbours._fields)) if path.exists() else None
    return EncodedCorpus(
        dictionary, codes, plain, vocabulary, _stored(folder), _run(folder), spelling=spelling, saved_neighbours=saved
    )


def _memory_limit() -> float:
    try:
        return float(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIB)
    except ValueError:
        raise BsfError(f"{_LIMIT_VARIABLE} must be a number of GiB, not {os.environ[_LIMIT_VARIABLE]!r}.") from None


def _run(folder: CodesFolder) -> Path | None:
    """Returns the workdir that trained the dictionary, unless that is gone or now holds another run."""
    if not folder.header["run"]:
        return None
    run = to_path(folder.header["run"])
    if not (run / "export" / HEADER).exists():
        return None
    ours, theirs = (files.read_json(each / HEADER) for each in (folder.folder / DICTIONARY, run / "export"))
    return run if all(ours.get(key) == theirs.get(key) for key in ("config", "metrics", "data")) else None


def _stored(folder: CodesFolder) -> Residuals | None:
    if not (path := folder.header["store"]) or not (to_path(path) / store.HEADER).exists():
        return None
    stored = store.Store(path)
    if stored.contents.flat() != folder.header["data"]:
        return None

    def read(rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        edges = stored.layout.window_edges
        windows = np.searchsorted(edges, rows, side="right") - 1
        return np.array(
            [
                stored.read(np.array([w]))[row - edges[w]].astype(np.float32)
                for w, row in zip(windows, rows, strict=True)
            ]
        )

    return read
