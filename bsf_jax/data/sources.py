"""Stores, streams, users' arrays and synthetic data have one interface: rows that are read a chunk at a time.

`stream.py` and `token_arrays.py` hold the sources that need a model's files.
"""

import abc
import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, UInt64
from tqdm import tqdm

from bsf_jax import synthetic
from bsf_jax.corpus.hashes import NOTHING, hash_of, is_among, row_hashes, scramble
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document, unpack
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.site import Site
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.store import DTYPE, HEADER, Contents, Store
from bsf_jax.formats.windows import Layout, edges_of, ranges
from bsf_jax.readers.arrays import Arrays

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

Chunks = Int[np.ndarray, " n"]
Rows = Float[np.ndarray, "N d"]
BY_HASH = "by_hash"
_SYNTHETIC_CHUNK = 1024
_FEWEST_SEQUENCES = 10  # of fewer, one is too much to hold out, so each chunk is hashed alone
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by it
_CHUNKS_HASHED_AT_ONCE = 32
# Of large arrays, only some rows are marks: about so many in all, and at least one in so many.
_MARKED_ROWS = 2**18
_MOST_ROWS_PER_MARK = 64


class Parts(NamedTuple):
    """The documents or chunks of a source, as `trained_on.py` recognises them."""

    hashes: UInt64[np.ndarray, " parts"]
    of_chunk: Int[np.ndarray, " n"]  # the part that each chunk belongs to
    marks: UInt64[np.ndarray, " marks"] = NOTHING
    of_mark: Int[np.ndarray, " marks"] = np.empty(0, int)


class Source(abc.ABC):
    """The activations of one place, in chunks. A chunk is a stretch of rows that is read and shuffled as one."""

    width: int
    chunk_edges: Int[np.ndarray, " chunks+1"]
    identity: dict[str, Any]  # equal for equal rows, wherever they lie
    part_hashes: np.ndarray  # of its documents or files, to tell whether two sources overlap
    unit: str  # what its `parts` are called. Only parts of one unit can be compared.
    site: Site | None = None
    model: "LanguageModel | None" = None  # which computes its rows, if it is a stream
    store: Store | None = None  # which holds its rows, if one does
    arrays: Arrays | None = None  # the users' files that hold its rows, if any do
    checksums: Mapping[str, int] = {}  # of those files, by a stamp that changes when a file is touched

    @property
    def text(self) -> "TextSource | None":
        """The source itself, if its tokens are known."""
        return None

    @abc.abstractmethod
    def read(self, chunks: Chunks) -> Rows:
        """Returns the rows of some chunks, in the order given."""

    @abc.abstractmethod
    def parts(self, chunks: Chunks, known: UInt64[np.ndarray, " m"] | None) -> Parts:
        """Returns the parts of some chunks. With `known`, only those marks are needed. Every host must call it."""

    def buffer_reader(self, sources: Sequence[Self]) -> Callable[[Chunks], list[Rows]]:
        """Returns a function that reads a shuffle buffer from each of some sources with the same tokens as this one."""
        return lambda chunks: [source.read(chunks) for source in sources]

    def at(self, layer: int, site: str) -> Self:
        """Returns a source of the same tokens, at another place."""
        raise BsfError("Saved activations have only one data.layer and data.site. To read several, stream them.")

    def cuts(self) -> Int[np.ndarray, " cuts"]:
        """Returns the chunks before which held-out data may be cut off."""
        return np.arange(1, len(self.chunk_edges) - 1)

    def chunk_hashes(self) -> UInt64[np.ndarray, " chunks"]:
        """Returns hashes that put the chunks in a fair order. Runs record their split by these, so never change them.

        Only users' arrays need them, since they may be sorted. Other sources are in a fair order already.
        """
        return np.arange(len(self.chunk_edges) - 1, dtype=np.uint64)

    def resuming(self, before: Mapping[str, Any]) -> Self:
        """Returns the source with which to go on with a job. `before` is what the job recorded of its data, if any."""
        return self

    def report_omissions(self) -> None:  # noqa: B027
        """Says what a stream's input holds that the stream does not."""


class TextSource(Source):
    """Activations of known tokens. A chunk is a window, and a part is a document."""

    unit = "document"

    def __init__(self, contents: Contents, layout: Layout):
        self.contents = contents
        self.layout = layout
        self.width = contents.width
        self.site: Site = contents.site
        self.chunk_edges = layout.window_edges
        self.identity = contents.flat()
        self.part_hashes = layout.document_hashes

    @property
    def text(self) -> Self:
        return self

    @abc.abstractmethod
    def read(self, chunks: Chunks, name: str = "activations") -> np.ndarray:
        """Returns the `activations` or `token_ids` of some windows, in the order given."""

    @abc.abstractmethod
    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields the documents with some rising ids, as `formats.documents.pack` gives them."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""

    def documents(self) -> Iterator[Document]:
        """Yields the documents in the order of their ids."""
        return (unpack(each).document for each in self.packed_documents(np.arange(self.layout.document_ids.max() + 1)))

    def spell(self, chunks: Chunks) -> Spelling:
        """Returns the spelling of the tokens of some windows, in the order given."""
        layout = self.layout
        first_windows = layout.first_windows()
        owners = np.searchsorted(first_windows, chunks, side="right") - 1
        ids, firsts, of_chunk = np.unique(layout.document_ids[owners], return_index=True, return_inverse=True)
        # A document is spelled from its start, so all of its windows are read.
        documents = owners[firsts]
        edges = edges_of(layout.document_edges[documents + 1] - layout.document_edges[documents])
        token_ids = self.read(ranges(first_windows[documents], first_windows[documents + 1]), "token_ids")
        texts = map(unpack, self.packed_documents(ids))
        spelling = Spelling.of(zip(texts, np.split(token_ids, edges[1:-1]), strict=True), self.vocabulary())
        starts = edges[of_chunk] + self.chunk_edges[chunks] - layout.document_edges[owners]
        return Spelling(spelling.pieces, spelling.ids[ranges(starts, starts + layout.lengths_of(chunks))])

    def parts(self, chunks: Chunks, known: UInt64[np.ndarray, " m"] | None) -> Parts:
        layout = self.layout
        of_chunk = np.searchsorted(layout.first_windows(), chunks, side="right") - 1
        if layout.marks is None or layout.mark_owners is None:
            return Parts(layout.document_hashes, of_chunk)
        return Parts(layout.document_hashes, of_chunk, layout.marks, layout.mark_owners)

    def cuts(self) -> Int[np.ndarray, " cuts"]:
        return self.layout.clean_cuts()


class StoreSource(TextSource):
    """The activations that `bsf harvest` saved."""

    def __init__(self, store: Store):
        super().__init__(store.contents, store.layout)
        self.store: Store = store

    def read(self, chunks: Chunks, name: str = "activations") -> np.ndarray:
        return self.store.read(chunks, name)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        return self.store.packed_documents(ids)

    def vocabulary(self) -> list[str]:
        return self.store.vocabulary()

    def buffer_reader(self, sources: Sequence[Self]) -> Callable[[Chunks], list[Rows]]:
        """It reads into the memory of buffers that are done with. Fresh memory takes longer to map than to fill."""
        spare: list[Rows] = []

        def read(store: Store, windows: Chunks) -> Rows:
            count = int(self.layout.lengths_of(windows).sum())
            memory = spare.pop() if spare else None
            if memory is None or len(memory) < count:
                memory = np.empty((count + count // 4, self.width), DTYPE)  # buffers differ a little in size
            rows = memory[:count]
            weakref.finalize(rows, spare.append, memory)
            return store.read(windows, out=rows)

        return lambda windows: [read(source.store, windows) for source in sources]


class ArraySource(Source):
    """Users' arrays. They are read through once, to refuse NaN and to take their checksums.

    `known_checksums` is the `checksums` of an earlier start. It spares that pass for files not touched since.
    """

    unit = "chunk"

    def __init__(self, arrays: Arrays, known_checksums: Mapping[str, int]):
        def scan(file: int, on_rows: Callable[[int], object]) -> tuple[str, int]:
            path = arrays.paths[file]
            status = path.stat()
            stamp = f"{path.resolve()}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            return stamp, known_checksums[stamp] if stamp in known_checksums else arrays.checksum(file, on_rows)

        scans = _divide_among_hosts(scan, np.diff(arrays.file_edges), "Checking the arrays")
        self.arrays: Arrays = arrays
        self.width = arrays.width
        self.chunk_edges = arrays.chunk_edges
        self.checksums = dict(scans)
        self.part_hashes = np.array([checksum for _, checksum in scans], np.uint64)
        self.identity = {
            "files": len(arrays.paths),
            "tokens": int(arrays.file_edges[-1]),
            "width": arrays.width,
            "checksum": f"{zlib.crc32(self.part_hashes.data):08x}",
        }

    def read(self, chunks: Chunks) -> Rows:
        return self.arrays.read(chunks)

    def parts(self, chunks: Chunks, known: UInt64[np.ndarray, " m"] | None) -> Parts:
        """The marks are the hashes of the rows that are `known`, or else of a regular sample of the rows."""
        numbers = np.arange(len(chunks))
        groups = np.split(numbers, numbers[_CHUNKS_HASHED_AT_ONCE::_CHUNKS_HASHED_AT_ONCE])
        lengths = np.diff(self.chunk_edges)[chunks]
        rows_per_mark = int(np.clip(self.chunk_edges[-1] // _MARKED_ROWS, 1, _MOST_ROWS_PER_MARK))

        def hash_group(index: int, on_rows: Callable[[int], object]) -> tuple[list[int], list[int], list[int]]:
            group = groups[index]
            rows = row_hashes(self.read(chunks[group]))
            on_rows(len(rows))
            hashes = np.add.reduceat(scramble(rows), edges_of(lengths[group])[:-1])
            is_mark = rows % rows_per_mark == 0 if known is None else is_among(rows, known)
            return hashes.tolist(), rows[is_mark].tolist(), group.repeat(lengths[group])[is_mark].tolist()

        found = _divide_among_hosts(
            hash_group, np.array([lengths[each].sum() for each in groups]), "Hashing the arrays"
        )
        hashes, marks, of_mark = (np.fromiter(itertools.chain(*each), np.uint64) for each in zip(*found, strict=True))
        return Parts(hashes, numbers, marks, of_mark.astype(int))

    def chunk_hashes(self) -> UInt64[np.ndarray, " chunks"]:
        """It is the Fibonacci hash of a chunk's sequence, whose largest values lie evenly spread over the files."""
        sequences, numbers = np.unique(self.arrays.chunk_sequences, return_inverse=True)
        if len(sequences) < _FEWEST_SEQUENCES:
            numbers = np.arange(len(numbers))
        return (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO


class SyntheticSource(Source):
    """Synthetic data. Each chunk is drawn from a seed of its own, whenever it is read."""

    unit = "synthetic chunk"

    def __init__(self, name: str):
        self._recipe = synthetic.parse(name)
        self.width = self._recipe.width
        self.chunk_edges = np.append(np.arange(0, self._recipe.tokens, _SYNTHETIC_CHUNK), self._recipe.tokens)
        self.part_hashes = np.array([zlib.crc32(repr(self._recipe).encode())], np.uint64)
        self.identity = {"width": self.width, "checksum": repr(self._recipe)}

    def read(self, chunks: Chunks) -> Rows:
        return np.concatenate([self._draw(chunk) for chunk in chunks])

    def parts(self, chunks: Chunks, known: UInt64[np.ndarray, " m"] | None) -> Parts:
        recipe = repr(dataclasses.replace(self._recipe, tokens=1))  # sources that differ only in length begin alike
        return Parts(scramble(chunks.astype(np.uint64) + np.uint64(hash_of(recipe.encode()))), np.arange(len(chunks)))

    def _draw(self, chunk: int) -> Rows:
        count = self.chunk_edges[chunk + 1] - self.chunk_edges[chunk]
        return self._recipe.sample(count, np.random.default_rng([self._recipe.seed, 1, chunk])).x


class Split(NamedTuple):
    """Some of a source's chunks. A run's training part also has the `record` that the run writes down."""

    source: Source
    chunks: Chunks
    record: Sequence[Any] = ()

    @classmethod
    def from_record(cls, source: Source, record: Sequence[Any]) -> "Split":
        """Returns the chunks from a start up to a stop. If `BY_HASH` follows, they count in the order of the hashes."""
        chunks = np.arange(record[0], record[1])
        if BY_HASH in record:
            chunks = np.sort(np.argsort(source.chunk_hashes(), kind="stable")[chunks])
        return cls(source, chunks, tuple(record))

    @property
    def chunk_lengths(self) -> Int[np.ndarray, " n"]:
        """The rows in each of its chunks."""
        return np.diff(self.source.chunk_edges)[self.chunks]

    @property
    def tokens(self) -> int:
        """The number of its rows."""
        return int(self.chunk_lengths.sum())


def whole(source: Source) -> Split:
    """Returns all of a source as a split."""
    return Split.from_record(source, (0, len(source.chunk_edges) - 1))


def open_source(patterns: Sequence[PathLike], known_checksums: Mapping[str, int] | None = None) -> Source:
    """Opens one store's folder, or any number of files of activations, globs and folders."""
    if len(patterns) == 1 and str(patterns[0]).startswith(synthetic.PREFIX):
        return SyntheticSource(str(patterns[0]))
    if len(patterns) == 1 and (to_path(patterns[0]) / HEADER).exists():
        store = Store(patterns[0])
        hosts.on_first(store.check_complete)
        return StoreSource(store)
    return ArraySource(Arrays(patterns), known_checksums or {})


def _divide_among_hosts(work: Callable[..., Any], rows: Int[np.ndarray, " items"], title: str) -> list[Any]:
    """Calls `work(item, on_rows)` for each item, on one of the hosts, and returns all of the results in order."""
    mine = hosts.my_share(list(range(len(rows))))
    with tqdm(total=int(rows[mine].sum()), desc=title, unit="tok", unit_scale=True, delay=2, leave=False) as bar:
        shares = hosts.gather(lambda: [(item, work(item, bar.update)) for item in mine])
    return [result for _, result in sorted(itertools.chain(*shares))]
