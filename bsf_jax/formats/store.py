"""The activation store that `bsf harvest` writes. `docs/formats.md` describes its files."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.errors import BsfError, Damaged
from bsf_jax.formats import documents, files, paths, tensor_header
from bsf_jax.formats.documents import Document
from bsf_jax.formats.shard import DTYPE, ID_ARRAYS, Shard
from bsf_jax.formats.site import Site
from bsf_jax.formats.windows import Layout, edges_of

FORMAT_VERSION = 1
HEADER = "store.json"
_INDEX = "index.safetensors"
VOCABULARY = "vocabulary.json"
OUTPUTS = (_INDEX, documents.DOCUMENTS, documents.INDEX, VOCABULARY, "shard-*.safetensors")
_LAYOUT_ARRAYS = ("document_ids", "document_hashes", "document_edges", "marks", "mark_owners")
_REQUESTS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Contents:
    """All that decides a store's rows. Two harvests with equal contents write the same store."""

    site: Site
    width: int
    tokens: int
    token_digest: str
    compute_dtype: str

    def flat(self) -> dict[str, Any]:
        """Returns the contents as one level of keys, by which two harvests are compared."""
        sizes = {"width": self.width, "tokens": self.tokens, "token_digest": self.token_digest}
        return self.site.identity() | sizes | {"compute_dtype": self.compute_dtype}


def bytes_per_token(width: int) -> int:
    """Returns the disk space that a token takes in a store."""
    return width * DTYPE.itemsize + 4 * len(ID_ARRAYS)


class Store:
    """A folder of activation shards, each a whole number of windows."""

    def __init__(self, folder: paths.PathLike):
        self.folder = paths.to_path(folder)
        self.is_remote = paths.is_remote(folder)
        self._opened = functools.lru_cache(maxsize=2**14)(self._open)  # so that a shard's header is read once
        header = files.read_versioned(self.folder / HEADER, FORMAT_VERSION)
        self.header = header
        try:
            site = Site.from_header(header)
            self.contents = Contents(
                site, header["width"], header["tokens"], header["token_digest"], header["compute_dtype"]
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
        arrays: dict[str, Any] = files.read_tensors(self.folder / _INDEX)
        site = self.contents.site
        return Layout(**arrays, context_length=site.context_length, added_positions=site.added_positions)

    def documents(self) -> Iterator[Document]:
        """Yields the documents in the order of their ids."""
        return (stored.document for stored in documents.read_all(self.folder))

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields the documents with some rising ids, as `formats.documents.pack` gives them."""
        return documents.read_packed(self.folder, ids)

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return files.read_json(self.folder / VOCABULARY)

    @property
    def num_shards(self) -> int:
        """How many shards the finished store has."""
        return -(-(len(self.layout.window_edges) - 1) // self.windows_per_shard)

    def shard_path(self, shard: int) -> Path:
        """Returns the file of a shard."""
        return self.folder / f"shard-{shard:06d}.safetensors"

    def shard_edges(self, shard: int) -> Int[np.ndarray, " windows+1"]:
        """Returns the rows of the store at which a shard's windows begin and end."""
        first = shard * self.windows_per_shard
        return self.layout.window_edges[first : first + self.windows_per_shard + 1]

    def write_shard(self, shard: int, activations: Float[np.ndarray, "N d"], token_ids: Int[np.ndarray, " N"]) -> None:
        """Writes the rows of one shard."""
        rows = np.arange(*self.shard_edges(shard)[[0, -1]])
        ids = token_ids, self.layout.documents_at(rows), self.layout.positions_at(rows)
        self._open(shard).write(activations, dict(zip(ID_ARRAYS, ids, strict=True)))

    def unwritten_shards(self) -> list[int]:
        """Returns the shards that are missing or truncated. In a bucket, an object that is listed is whole."""
        present = set(paths.names_in(self.folder))

        def is_written(path: Path) -> bool:
            return path.name in present and (self.is_remote or tensor_header.is_whole(path))

        return [shard for shard in range(self.num_shards) if not is_written(self.shard_path(shard))]

    def check_complete(self) -> None:
        """Raises a `BsfError` if the harvest did not finish."""
        advice = "Run the same `bsf harvest` command again to finish it."
        if not self.has_index:
            raise BsfError(f"The store {self.folder} is unfinished. {advice}")
        if unwritten := self.unwritten_shards():
            raise BsfError(
                f"The store {self.folder} has {len(unwritten)} of {self.num_shards} shards missing or truncated, "
                f"the first being {self.shard_path(unwritten[0]).name}. {advice}"
            )

    def read(
        self, windows: Int[np.ndarray, " n"], name: str = "activations", out: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the rows of some windows, in the order given, and in `out` if that is given.

        `name` is `activations`, `token_ids`, `document_ids` or `positions`.
        """
        edges = self.layout.window_edges
        windows = np.asarray(windows)
        places = edges_of(edges[windows + 1] - edges[windows])
        if out is not None:
            rows = out
        elif name == "activations":
            rows = np.empty((places[-1], self.contents.width), DTYPE)
        else:
            rows = np.empty(places[-1], np.int32)

        def fill(members: Int[np.ndarray, " run"]) -> None:
            shard, first = divmod(int(windows[members[0]]), self.windows_per_shard)
            self._opened(shard).read(name, first, [rows[places[i] : places[i + 1]] for i in members])

        # Windows that lie side by side in a shard are read together.
        order = np.argsort(windows)
        is_first = (np.diff(windows[order]) != 1) | (windows[order][1:] % self.windows_per_shard == 0)
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE if self.is_remote else os.cpu_count()) as readers:
            list(readers.map(fill, filter(len, np.split(order, 1 + np.flatnonzero(is_first)))))
        return rows

    def _open(self, shard: int) -> Shard:
        return Shard(self.shard_path(shard), self.shard_edges(shard))
