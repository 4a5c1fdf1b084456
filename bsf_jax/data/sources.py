"""A stream, a store, users' arrays and synthetic data, behind one interface: rows that are read a chunk at a time."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from jaxtyping import Float, Int, UInt64
from tqdm import tqdm

from bsf_jax import synthetic
from bsf_jax.data.token_arrays import TokenArrays
from bsf_jax.devices import hosts
from bsf_jax.formats import store
from bsf_jax.formats.documents import unpack
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.site import Site
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.windows import edges_of, ranges
from bsf_jax.readers.arrays import Arrays

if TYPE_CHECKING:
    from bsf_jax.data.stream import Stream

BY_HASH = "by_hash"
_SYNTHETIC_CHUNK = 1024
_FEWEST_SEQUENCES = 10  # of fewer, one is too much to hold out, so each chunk is hashed alone
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by it


class Source(Protocol):
    """Rows of activations, in chunks: stretches of rows that are read and shuffled as one."""

    width: int
    site: Site | None
    chunk_edges: Int[np.ndarray, " chunks+1"]
    cuts: Int[np.ndarray, " cuts"]  # the chunks before which held-out data may be cut off
    identity: dict[str, Any]  # equal for equal rows, wherever they lie
    part_hashes: np.ndarray  # of its documents or files, to tell whether two sources overlap

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""


class TextSource:
    """Activations of known tokens. A chunk is a window."""

    def __init__(self, windows: "store.Store | Stream | TokenArrays"):
        self.windows = windows
        self.width = windows.contents.width
        self.site: Site | None = windows.contents.site
        self.chunk_edges = windows.layout.window_edges
        self.cuts = windows.layout.clean_cuts()
        self.identity: dict[str, Any] = windows.contents.flat()
        self.part_hashes = windows.layout.document_hashes

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""
        return self.windows.read(chunks)

    def spell(self, chunks: Int[np.ndarray, " n"]) -> Spelling:
        """Returns the spelling of the tokens of some windows, in the order given."""
        layout = self.windows.layout
        first_windows = layout.first_windows()
        owners = np.searchsorted(first_windows, chunks, side="right") - 1
        ids, firsts, of_chunk = np.unique(layout.document_ids[owners], return_index=True, return_inverse=True)
        # A document is spelled from its start, so all of its windows are read.
        documents = owners[firsts]
        edges = edges_of(layout.document_edges[documents + 1] - layout.document_edges[documents])
        token_ids = self.windows.read(ranges(first_windows[documents], first_windows[documents + 1]), "token_ids")
        texts = map(unpack, self.windows.packed_documents(ids))
        spelling = Spelling.of(zip(texts, np.split(token_ids, edges[1:-1]), strict=True), self.windows.vocabulary())
        starts = edges[of_chunk] + self.chunk_edges[chunks] - layout.document_edges[owners]
        return Spelling(spelling.pieces, spelling.ids[ranges(starts, starts + layout.lengths_of(chunks))])


class ArraySource:
    """Users' arrays, read through once, a share by each host, to refuse NaN and to take their checksums.

    `known_checksums` is the `checksums` of an earlier start. It spares that pass for files not touched since.
    """

    def __init__(self, arrays: Arrays, known_checksums: Mapping[str, int]):
        self.arrays = arrays
        self.width = arrays.width
        self.site: Site | None = None
        self.chunk_edges = arrays.chunk_edges
        self.cuts = np.arange(1, len(arrays.chunk_edges) - 1)
        mine = hosts.my_share(list(range(len(arrays.paths))))
        scans = sorted(itertools.chain(*hosts.gather(lambda: _scan(arrays, mine, known_checksums))))
        self.checksums = {stamp: checksum for _, stamp, checksum in scans}
        self.part_hashes = np.array([checksum for *_, checksum in scans], np.uint64)
        self.identity: dict[str, Any] = {
            "files": len(arrays.paths),
            "tokens": int(arrays.file_edges[-1]),
            "width": arrays.width,
            "checksum": f"{zlib.crc32(self.part_hashes.data):08x}",
        }

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""
        return self.arrays.read(chunks)


class SyntheticSource:
    """Synthetic data. Each chunk is drawn from a seed of its own, whenever it is read."""

    def __init__(self, name: str):
        self._model = synthetic.parse(name)
        self.width: int = self._model.width
        self.site: Site | None = None
        self.chunk_edges = np.append(np.arange(0, self._model.tokens, _SYNTHETIC_CHUNK), self._model.tokens)
        self.cuts = np.arange(1, len(self.chunk_edges) - 1)
        self.part_hashes = np.array([zlib.crc32(repr(self._model).encode())], np.uint64)
        self.identity: dict[str, Any] = {"width": self.width, "checksum": repr(self._model)}
        self.recipe = repr(dataclasses.replace(self._model, tokens=1))  # equal for sources that begin alike

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""
        return np.concatenate([self._draw(chunk) for chunk in chunks])

    def _draw(self, chunk: int) -> Float[np.ndarray, "N d"]:
        count = self.chunk_edges[chunk + 1] - self.chunk_edges[chunk]
        return self._model.sample(count, np.random.default_rng([self._model.seed, 1, chunk])).x


@dataclasses.dataclass(frozen=True)
class Split:
    """A part of a source: the chunks from `start` up to `stop`, or `only` some of them. Training never uses `only`.

    With `by_hash`, `start` and `stop` count the chunks in the order of their `chunk_hashes`.
    """

    source: Source
    start: int
    stop: int
    only: Int[np.ndarray, " chunks"] | None = dataclasses.field(default=None, compare=False)
    by_hash: bool = False

    @classmethod
    def from_record(cls, source: Source, record: Sequence[Any]) -> "Split":
        """Undoes `record`."""
        return cls(source, start=record[0], stop=record[1], by_hash=BY_HASH in record)

    @property
    def record(self) -> tuple[Any, ...]:
        """What a run writes down of its training part."""
        return (self.start, self.stop, BY_HASH) if self.by_hash else (self.start, self.stop)

    @functools.cached_property
    def chunks(self) -> Int[np.ndarray, " chunks"]:
        """The numbers of its chunks in the source."""
        if self.only is not None:
            return self.only
        if self.by_hash:
            return np.sort(np.argsort(chunk_hashes(self.source), kind="stable")[self.start : self.stop])
        return np.arange(self.start, self.stop)

    @property
    def chunk_lengths(self) -> Int[np.ndarray, " chunks"]:
        """The rows in each of its chunks."""
        return np.diff(self.source.chunk_edges)[self.chunks]

    @property
    def tokens(self) -> int:
        """The number of its rows."""
        return int(self.chunk_lengths.sum())


def chunk_hashes(source: Source) -> UInt64[np.ndarray, " chunks"]:
    """Returns a hash for each chunk of users' arrays. Chunks that begin in the same sequence get the same one.

    It is the hash of the sequence's token ids, if there are any. Otherwise it is the Fibonacci hash of its number,
    whose largest values lie evenly spread over the files. Runs record their split by these, so never change them.
    """
    if isinstance(source, TextSource):
        layout = source.windows.layout
        return layout.document_hashes.repeat(np.diff(layout.first_windows()))
    assert isinstance(source, ArraySource)
    sequences, numbers = np.unique(source.arrays.chunk_sequences, return_inverse=True)
    if len(sequences) < _FEWEST_SEQUENCES:
        numbers = np.arange(len(numbers))
    return (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO


def whole(source: Source) -> Split:
    """Returns all of a source as a split."""
    return Split(source, 0, len(source.chunk_edges) - 1)


def stream_of(source: Source) -> "Stream | None":
    """Returns the stream that computes the source's rows, if one does."""
    if isinstance(source, TextSource) and not isinstance(source.windows, store.Store | TokenArrays):
        return source.windows
    return None


def arrays_of(source: Source) -> ArraySource | None:
    """Returns the users' arrays that hold the source's rows, if any do."""
    if isinstance(source, TextSource) and isinstance(source.windows, TokenArrays):
        return source.windows.source
    return source if isinstance(source, ArraySource) else None


def report_omissions(source: Source) -> None:
    """Says what a stream's input holds that the stream does not."""
    if stream := stream_of(source):
        stream.report_omissions()


def open_source(patterns: Sequence[PathLike], known_checksums: Mapping[str, int] | None = None) -> Source:
    """Opens one store's folder, or any number of files of activations, globs and folders."""
    if len(patterns) == 1 and str(patterns[0]).startswith(synthetic.PREFIX):
        return SyntheticSource(str(patterns[0]))
    if len(patterns) == 1 and (to_path(patterns[0]) / store.HEADER).exists():
        stored = store.Store(patterns[0])
        hosts.on_first(stored.check_complete)
        return TextSource(stored)
    return ArraySource(Arrays(patterns), known_checksums or {})


def _scan(arrays: Arrays, files: list[int], known: Mapping[str, int]) -> list[tuple[int, str, int]]:
    """Returns each file's number, a stamp that changes when the file is touched, and its checksum."""
    scans = []
    checksums = dict(known)
    total = int(np.diff(arrays.file_edges)[files].sum())
    with tqdm(total=total, desc="Checking the arrays", unit="tok", unit_scale=True, delay=2, leave=False) as progress:
        for file in files:
            path = arrays.paths[file]
            status = path.stat()
            stamp = f"{path.resolve()}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            if stamp not in checksums:
                checksums[stamp] = arrays.checksum(file, progress.update)
            scans.append((file, stamp, checksums[stamp]))
    return scans
