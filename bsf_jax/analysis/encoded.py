"""Encoded text: a dictionary's codes beside the tokens that they stand for, indexed by block."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.dictionary import Dictionary, load_dictionary, slices
from bsf_jax.analysis.geometry import Neighbours, nearest_blocks
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, store
from bsf_jax.formats.codes import DICTIONARY, EFFECTS, NEIGHBOURS, PICTURES, CodesFolder, Effects, PackedCodes
from bsf_jax.formats.dictionary import HEADER
from bsf_jax.formats.documents import Document
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.pictures import Pictures, open_pictures
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.windows import edges_of
from bsf_jax.libraries import lengths

Residuals = Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "n d"]]  # from rows to their raw activations
_Arrays = TypeVar("_Arrays", Neighbours, Effects)

_LIMIT_VARIABLE = "BSF_CODES_GIB"
_DEFAULT_GIB = 2
_BYTES_PER_ENTRY = 16  # beside its coordinates: its block, and 12 bytes while it is indexed
_BYTES_PER_ROW = 96  # its ids and its text


class Firing(NamedTuple):
    """The rows on which one block is active, and what it adds to each, in an orthonormal basis of the block."""

    rows: Int[np.ndarray, " n"]  # in rising order
    coordinates: Float[np.ndarray, "n b"]

    @property
    def norms(self) -> Float[np.ndarray, " n"]:
        """The block's strength on each row."""
        return lengths(self.coordinates)

    def at(self, rows: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m b"]:
        """Returns the coordinates on any rows, with zeros where the block is not active."""
        if not len(self.rows):
            return np.zeros((len(rows), self.coordinates.shape[1]), np.float32)
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        is_active = self.rows[places] == rows
        return self.coordinates[places] * is_active[:, None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EncodedCorpus:
    """A dictionary, its codes for some text, and that text. A row is one token. `load_codes` opens one.

    Attributes:
        dictionary: The dictionary that made the codes.
        codes: Each row's active blocks, their coordinates, and the row's token, document and position.
        documents: The documents, in the order of their ids.
        vocabulary: The text of each token id.
        residuals: Returns the raw activations of some rows. It is None if they cannot be had.
        run: The workdir that trained the dictionary, if it is still there.
        groups: A number for each document. `in_first_half` keeps equal numbers together. By default it keeps copies.
        samples: How many raw activations to average for one mean. It is smaller where they are slow to get.
        spelling: The text of each row. By default, each token is spelled as in the vocabulary.
        saved_neighbours: What `bsf encode` found for the blocks that are not empty, if it saved any.
        effects: The tokens that each block promotes and suppresses, if `bsf encode` saved them.
        pictures: Returns the JPEG file of an image, if `bsf encode` saved pictures.
    """

    dictionary: Dictionary
    codes: PackedCodes
    documents: Sequence[Document]
    vocabulary: Sequence[str]
    residuals: Residuals | None = None
    run: Path | None = None
    groups: Int[np.ndarray, " documents"] | None = None
    samples: int = 200
    spelling: Spelling | None = None
    saved_neighbours: Neighbours | None = None
    effects: Effects | None = None
    pictures: Pictures | None = None

    def __repr__(self) -> str:
        return f"EncodedCorpus({self.num_tokens:,} tokens of {len(self.documents):,} documents, by {self.dictionary})"

    @property
    def num_tokens(self) -> int:
        """The number of rows, masked ones included."""
        return len(self.codes.kept)

    @property
    def num_blocks(self) -> int:
        """The number of blocks, empty ones included."""
        return len(self.dictionary.frames)

    @functools.cached_property
    def uses(self) -> Int[np.ndarray, " G"]:
        """The number of rows on which each block is active."""
        return np.diff(self._by_block.indptr)

    @functools.cached_property
    def energies(self) -> Float[np.ndarray, " G"]:
        """Each block's squared norms, summed over all rows."""
        return np.array(
            [np.square(self.firing(block).coordinates).sum(dtype=float) for block in range(self.num_blocks)]
        )

    def firing(self, block: int) -> Firing:
        """Returns where a block is active, and its coordinates there.

        Args:
            block: The block's id.

        >>> from bsf_jax.analysis import toy_codes
        >>> encoded = toy_codes()
        >>> " March" in encoded.tokens(encoded.firing(0).rows)
        True
        """
        if not 0 <= block < self.num_blocks:
            raise BsfError(f"There is no block {block}: they run from 0 to {self.num_blocks - 1}.")
        span = slice(*self._by_block.indptr[block : block + 2])
        coordinates = self.codes.coordinates.take(self._by_block.data[span], axis=0)
        return Firing(self._by_block.indices[span], coordinates @ self.dictionary.stretches[block])

    def norms_of(self, entries: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Returns the norms of some entries of `codes`, as `Firing.norms` gives them."""
        norms = np.empty(len(entries), np.float32)
        for part in slices(len(entries), self.dictionary.stretches[0].size):
            stretches = self.dictionary.stretches[self.codes.blocks[entries[part]]]
            added = np.einsum("nb,nbc->nc", self.codes.coordinates[entries[part]], stretches)
            norms[part] = np.linalg.norm(added, axis=1)
        return norms

    def neighbours(self, count: int, among: Int[np.ndarray, " n"]) -> Neighbours:
        """Returns what `nearest_blocks` does, without a search if `bsf encode` saved the answer."""
        saved = self.saved_neighbours
        if saved and count <= saved.blocks.shape[1] and np.array_equal(among, np.flatnonzero(self.dictionary.sizes)):
            return Neighbours(saved.blocks[:, :count], saved.overlaps[:, :count])
        return nearest_blocks(self.dictionary, count, among)

    def in_first_half(self, seed: int = 0) -> Bool[np.ndarray, " N"]:
        """Splits the documents into two random halves, and returns whether each row is in the first."""
        groups = self.groups
        if groups is None:
            numbers: dict[str, int] = {}
            groups = np.array([numbers.setdefault(each.text or each.origin, len(numbers)) for each in self.documents])
        is_first_group = np.random.default_rng(seed).permutation(groups.max() + 1) % 2 == 0
        return is_first_group[groups][self.codes.document_ids]

    def tokens(self, rows: Int[np.ndarray, " n"] | slice) -> list[str]:
        """Returns the text of some tokens. A character that is split among several goes with the last of them.

        Args:
            rows: The tokens' rows, as an array or a slice.
        """
        return self._spelling.at(rows)

    @property
    def labels(self) -> Spelling:
        """The spelling for tokens that are shown alone, where part of a character is shown as all of it."""
        return self._spelling.labels

    @functools.cached_property
    def words(self) -> Spelling:
        """The `labels` in lower case and without white space around them, so that " War" and "war" are one word."""
        numbers: dict[str, int] = {}
        word_of_label = [numbers.setdefault(label.strip().lower(), len(numbers)) for label in self.labels.pieces]
        return Spelling(list(numbers), np.array(word_of_label, np.int32)[self.labels.ids])

    @functools.cached_property
    def text(self) -> tuple[str, Int[np.ndarray, " N+1"]]:
        """All the tokens joined into one string, and where in it each begins. Each document starts a new line."""
        pieces = self.tokens(slice(None))
        for row in _first_rows(self.codes):
            pieces[row] = "\n" + pieces[row]
        return "".join(pieces), edges_of(np.fromiter(map(len, pieces), int, len(pieces)))

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return self.spelling or Spelling(self.vocabulary, self.codes.token_ids)

    @functools.cached_property
    def _by_block(self) -> "scipy.sparse.csc_array":
        """A sparse [N, G] matrix, stored by block. Its values are the entries' places in `codes`."""
        entries = len(self.codes.blocks)
        dtype = np.int32 if entries < 2**31 else np.int64
        by_row = np.arange(entries, dtype=dtype), self.codes.blocks, self.codes.edges.astype(dtype)
        return scipy.sparse.csr_array(by_row, (self.num_tokens, self.num_blocks)).tocsc()


def load_codes(path: PathLike) -> EncodedCorpus:
    """Opens the codes that `bsf encode` wrote, for analysis.

    It loads as many tokens as fit in BSF_CODES_GIB of memory, 2 by default. They are a fair sample of the documents.
    Raw activations come from the store that was encoded, if it is still there.

    Args:
        path: The folder that was given to `bsf encode --out`.
    """
    folder = CodesFolder(to_path(path))
    if not folder.header["has_text"]:
        raise BsfError(f"{path} holds the codes of bare activations. Analyses need tokens: encode a store, or text.")
    dictionary = load_dictionary(folder.folder / DICTIONARY)
    codes = _load_what_fits(folder, block_size=dictionary.frames.shape[1])
    stored = list(documents.read_all(folder.folder))
    vocabulary = folder.vocabulary()
    first_rows = _first_rows(codes)
    in_order = (stored[document] for document in codes.document_ids[first_rows])
    return EncodedCorpus(
        dictionary,
        codes,
        [each.document for each in stored],
        vocabulary,
        residuals=_stored_residuals(folder),
        run=_workdir(folder),
        spelling=Spelling.of(zip(in_order, np.split(codes.token_ids, first_rows[1:]), strict=True), vocabulary),
        saved_neighbours=_read_if_saved(folder.folder / NEIGHBOURS, Neighbours),
        effects=_read_if_saved(folder.folder / EFFECTS, Effects),
        pictures=open_pictures(folder.folder / PICTURES) if (folder.folder / PICTURES).exists() else None,
    )


def read_by_window(
    read_windows: Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "N d"]],
    window_edges: Int[np.ndarray, " windows+1"],
    width: int,
) -> Residuals:
    """Returns a reader of any rows' activations, given a reader of whole windows. It reads a few windows at a time."""

    def read_rows(rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n d"]:
        window_of_row = np.searchsorted(window_edges, rows, side="right") - 1
        offsets = rows - window_edges[window_of_row]
        windows = np.unique(window_of_row)
        x = np.empty((len(rows), width), np.float32)
        for part in slices(len(windows), int(np.diff(window_edges).max()) * width):
            some = windows[part]
            starts = edges_of(window_edges[some + 1] - window_edges[some])
            is_read = np.isin(window_of_row, some)
            x[is_read] = read_windows(some)[starts[np.searchsorted(some, window_of_row[is_read])] + offsets[is_read]]
        return x

    return read_rows


def _first_rows(codes: PackedCodes) -> Int[np.ndarray, " documents"]:
    """Returns the row at which each document begins."""
    return np.flatnonzero(np.diff(codes.document_ids, prepend=-1))


def _load_what_fits(folder: CodesFolder, block_size: int) -> PackedCodes:
    try:
        limit = float(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIB)
    except ValueError:
        raise BsfError(f"{_LIMIT_VARIABLE} must be a number of GiB, not {os.environ[_LIMIT_VARIABLE]!r}.") from None

    def fits(rows: int, entries: int) -> bool:
        return rows * _BYTES_PER_ROW + entries * (_BYTES_PER_ENTRY + 4 * block_size) <= limit * 2**30

    codes = folder.load(fits)
    cause = f"the analysis uses a fair sample that fits in {limit:g} GiB of memory; {_LIMIT_VARIABLE} raises that limit"
    left_out.report(folder.header["tokens"] - len(codes.kept), "token", cause)
    return codes


def _read_if_saved(path: Path, arrays: type[_Arrays]) -> _Arrays | None:
    return arrays(**files.read_tensors(path, *arrays._fields)) if path.exists() else None


def _workdir(folder: CodesFolder) -> Path | None:
    """Returns the workdir that trained the dictionary, unless that is gone or now holds another run."""
    run = to_path(folder.header["run"]) if folder.header["run"] else None
    if not run or not (run / "export" / HEADER).exists():
        return None
    ours = files.read_json(folder.folder / DICTIONARY / HEADER)
    theirs = files.read_json(run / "export" / HEADER)
    is_same_run = all(ours.get(key) == theirs.get(key) for key in ("config", "metrics", "data"))
    return run if is_same_run else None


def _stored_residuals(folder: CodesFolder) -> Residuals | None:
    """Returns a reader of the store that was encoded, unless that is gone or has changed."""
    path = folder.header["store"]
    if not path or not (to_path(path) / store.HEADER).exists():
        return None
    stored = store.Store(path)
    if stored.contents.flat() != folder.header["data"]:
        return None
    return read_by_window(stored.read, stored.layout.window_edges, stored.contents.width)
