"""The activation store that `bsf harvest` writes. `docs/formats.md` describes its files."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float, Int, UInt32
from zlib_ng import zlib_ng

from bsf_jax.errors import BsfError, Damaged
from bsf_jax.formats import documents, files, paths, tensor_header
from bsf_jax.formats.shards import VOCABULARY, ShardedFolder
from bsf_jax.formats.site import Site
from bsf_jax.formats.windows import Layout, edges_of

FORMAT_VERSION = 1
HEADER = "store.json"
_INDEX = "index.safetensors"
OUTPUTS = (_INDEX, documents.DOCUMENTS, documents.INDEX, VOCABULARY, "shard-*.safetensors")
# bfloat16 has float32's range. Some models' residuals pass float16's limit of 65,504.
DTYPE = np.dtype(ml_dtypes.bfloat16)
_ID_ARRAYS = ("token_ids", "document_ids", "positions")
_LAYOUT_ARRAYS = ("document_ids", "document_hashes", "document_edges", "marks", "mark_owners")
_REQUESTS_AT_ONCE = 16
_REMEMBERED_SHARDS = 2**14


@dataclasses.dataclass(frozen=True)
class Contents:
    """All that decides a store's rows. Two harvests with equal contents write the same store."""

    site: Site
    width: int
    tokens: int
    token_digest: str

    def flat(self) -> dict[str, Any]:
        """Returns the contents as one level of keys, by which two harvests are compared."""
        return self.site.identity() | {"width": self.width, "tokens": self.tokens, "token_digest": self.token_digest}


def bytes_per_token(width: int) -> int:
    """Returns the disk space that a token takes in a store."""
    return width * DTYPE.itemsize + 4 * len(_ID_ARRAYS)


class Store(ShardedFolder):
    """A folder of activation shards, each a whole number of windows."""

    command = "bsf harvest"
    shard_prefix = "shard"

    def __init__(self, folder: paths.PathLike):
        self.folder = paths.to_path(folder)
        self.header = header = files.read_versioned(self.folder / HEADER, FORMAT_VERSION)
        self._tables = functools.lru_cache(_REMEMBERED_SHARDS)(self._read_tables)
        try:
            self.contents = Contents(
                Site.from_header(header), header["width"], header["tokens"], header["token_digest"]
            )
            self.windows_per_shard: int = header["windows_per_shard"]
        except KeyError as error:
            raise Damaged(f"{self.folder / HEADER} is damaged: it has no {error}.") from None

    @classmethod
    def create(cls, folder: Path, contents: Contents, windows_per_shard: int) -> "Store":
        """Writes the header of a new store, and opens it."""
        header = {"format_version": FORMAT_VERSION, **contents.flat(), "windows_per_shard": windows_per_shard}
        files.write_json(folder / HEADER, contents.site.to_header() | header)
        return cls(folder)

    @property
    def has_index(self) -> bool:
        """Whether the index has been written. Shards come after it."""
        return (self.folder / _INDEX).exists()

    def write_index(self, layout: Layout, vocabulary: list[str]) -> None:
        """Writes the vocabulary and then the index, so that a store with an index has both."""
        files.write_json(self.folder / VOCABULARY, vocabulary)
        arrays = {name: array for name in _LAYOUT_ARRAYS if (array := getattr(layout, name)) is not None}
        files.write_tensors(self.folder / _INDEX, arrays)

    @functools.cached_property
    def layout(self) -> Layout:
        """Where its documents and windows begin."""
        if not self.has_index:
            raise BsfError(f"The store {self.folder} is unfinished. Run the same `bsf harvest` command again.")
        arrays: dict[str, Any] = files.read_tensors(self.folder / _INDEX)
        site = self.contents.site
        return Layout(**arrays, context_length=site.context_length, added_positions=site.added_positions)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields the documents with some rising ids, as `formats.documents.pack` gives them."""
        return documents.read_packed(self.folder, ids)

    @functools.cached_property
    def num_shards(self) -> int:  # type: ignore[override]
        """How many shards the finished store has."""
        return -(-(len(self.layout.window_edges) - 1) // self.windows_per_shard)

    def shard_edges(self, shard: int) -> Int[np.ndarray, " windows+1"]:
        """Returns the rows of the store at which a shard's windows begin and end."""
        first = shard * self.windows_per_shard
        return self.layout.window_edges[first : first + self.windows_per_shard + 1]

    def write_shard(self, shard: int, activations: Float[np.ndarray, "N d"], token_ids: Int[np.ndarray, " N"]) -> None:
        """Writes the rows of one shard."""
        edges = self.shard_edges(shard)
        rows = np.arange(edges[0], edges[-1])
        ids = token_ids, self.layout.documents_at(rows), self.layout.positions_at(rows)
        tensors = {name: array.astype(np.int32) for name, array in zip(_ID_ARRAYS, ids, strict=True)}
        activations = activations.astype(DTYPE, copy=False)
        checksums = _checksums(np.split(activations, edges[1:-1] - edges[0]))
        files.write_tensors(self.shard_path(shard), tensors | {"activations": activations, "checksums": checksums})

    def read(
        self, windows: Int[np.ndarray, " n"], name: str = "activations", out: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the rows of some windows, in the order given, and in `out` if that is given.

        `name` is `activations`, `token_ids`, `document_ids` or `positions`.
        """
        windows = np.asarray(windows)
        edges = edges_of(self.layout.lengths_of(windows))
        if out is not None:
            rows = out
        elif name == "activations":
            rows = np.empty((edges[-1], self.contents.width), DTYPE)
        else:
            rows = np.empty(edges[-1], np.int32)

        def fill(run: Int[np.ndarray, " run"]) -> None:
            self._read_run(int(windows[run[0]]), name, [rows[edges[i] : edges[i + 1]] for i in run])

        # Windows that lie side by side in a shard are read together.
        order = np.argsort(windows)
        is_first = (np.diff(windows[order]) != 1) | (windows[order][1:] % self.windows_per_shard == 0)
        threads = _REQUESTS_AT_ONCE if paths.is_remote(self.folder) else os.cpu_count()
        with concurrent.futures.ThreadPoolExecutor(threads) as readers:
            list(readers.map(fill, filter(len, np.split(order, 1 + np.flatnonzero(is_first)))))
        return rows

    def _read_run(self, first_window: int, name: str, windows: Sequence[np.ndarray]) -> None:
        """Fills an array for each of some consecutive windows. safetensors cannot read part of a file in a bucket."""
        shard, first = divmod(first_window, self.windows_per_shard)
        header, checksums = self._tables(shard)
        if name not in header:
            raise self._damaged(shard, f"it has no {name}")
        edges = self.shard_edges(shard)
        start = header[name].start + int(edges[first] - edges[0]) * windows[0][0].nbytes
        wanted = sum(window.nbytes for window in windows)
        found = paths.read_into(self.shard_path(shard), start, list(map(_bytes_of, windows)))
        if found < wanted or start + wanted > header[name].stop:
            raise self._damaged(shard, "it is truncated")
        if name == "activations" and not np.array_equal(_checksums(windows), checksums[first : first + len(windows)]):
            raise self._damaged(shard, "it fails its checksum")

    def _read_tables(self, shard: int) -> tuple[dict[str, tensor_header.TensorEntry], UInt32[np.ndarray, " windows"]]:
        """Returns a shard's header, and the checksums of its windows."""
        try:
            header = tensor_header.read_header(self.shard_path(shard))
            _, _, start, stop = header["checksums"]
        except (Damaged, FileNotFoundError, KeyError):
            raise self._damaged(shard, "it is missing or truncated, or its header cannot be read") from None
        return header, np.frombuffer(paths.read_range(self.shard_path(shard), start, stop), np.uint32)

    def _damaged(self, shard: int, symptom: str) -> Damaged:
        advice = "Delete it, and run the same `bsf harvest` command again."
        return Damaged(f"{self.shard_path(shard)} is damaged: {symptom}. {advice}")


def _checksums(windows: Sequence[Float[np.ndarray, "rows d"]]) -> UInt32[np.ndarray, " windows"]:
    """zlib-ng gives zlib's CRC-32 several times sooner."""
    return np.array([zlib_ng.crc32(_bytes_of(window)) for window in windows], np.uint32)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.view(np.uint8).data.cast("B")
