"""The activation store that `bsf harvest` writes. `docs/formats.md` describes its files."""

import dataclasses
import functools
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from jaxtyping import Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.site import Site
from bsf_jax.formats.text import Document
from bsf_jax.formats.windows import Layout, edges_of

FORMAT_VERSION = 1
HEADER = "store.json"
# bfloat16 has float32's range. Some models' residuals pass float16's limit of 65,504.
DTYPE = np.dtype(ml_dtypes.bfloat16)
_INDEX = "index.safetensors"
_DOCUMENTS = "documents.jsonl.gz"
_VOCABULARY = "vocabulary.json"
OUTPUTS = (_INDEX, _DOCUMENTS, _VOCABULARY, "shard-*.safetensors")
_LAYOUT_ARRAYS = ("document_ids", "document_hashes", "document_edges")
_ID_ARRAYS = ("token_ids", "document_ids", "positions")


@dataclasses.dataclass(frozen=True)
class Contents:
    """All that decides a store's rows. Two harvests with equal contents write the same store."""

    site: Site
    width: int
    tokens: int
    token_digest: str
    compute_dtype: str

    def flat(self) -> dict[str, str | int]:
        fields = dataclasses.asdict(self)
        return fields.pop("site") | fields

    @property
    def bytes_per_token(self) -> int:
        return self.width * DTYPE.itemsize + 4 * len(_ID_ARRAYS)


class Store:
    """A folder of activation shards, each a whole number of windows."""

    def __init__(self, folder: files.PathLike):
        self.folder = files.local_path(folder)
        header = files.read_versioned(self.folder / HEADER, FORMAT_VERSION)
        try:
            site = Site(**{field.name: header[field.name] for field in dataclasses.fields(Site)})
            self.contents = Contents(site, *(header[field.name] for field in dataclasses.fields(Contents)[1:]))
            self.windows_per_shard: int = header["windows_per_shard"]
        except KeyError as error:
            raise BsfError(f"{self.folder / HEADER} is damaged: it has no {error}.") from None

    @classmethod
    def create(cls, folder: Path, contents: Contents, windows_per_shard: int) -> "Store":
        header = {"format_version": FORMAT_VERSION, **contents.flat(), "windows_per_shard": windows_per_shard}
        files.write_json(folder / HEADER, header)
        return cls(folder)

    @property
    def has_index(self) -> bool:
        return (self.folder / _INDEX).exists()

    def write_index(self, layout: Layout, documents: Iterable[Document], vocabulary: list[str]) -> None:
        """Writes what surrounds the shards. The index goes last, and so vouches for the rest."""
        with files.replacing(self.folder / _DOCUMENTS) as partial, gzip.open(partial, "wt", compresslevel=1) as lines:
            lines.writelines(json.dumps(vars(document)) + "\n" for document in documents)
        files.write_json(self.folder / _VOCABULARY, vocabulary)
        files.write_tensors(self.folder / _INDEX, {name: getattr(layout, name) for name in _LAYOUT_ARRAYS})

    @functools.cached_property
    def layout(self) -> Layout:
        with files.open_tensors(self.folder / _INDEX) as index:
            arrays = {name: index.get_tensor(name) for name in _LAYOUT_ARRAYS}
        return Layout(**arrays, context_length=self.contents.site.context_length)

    def documents(self) -> Iterator[Document]:
        """The documents in the order of their ids."""
        with gzip.open(self.folder / _DOCUMENTS, "rt") as lines:
            yield from (Document(**json.loads(line)) for line in lines)

    def vocabulary(self) -> list[str]:
        """The text of each token id."""
        return files.read_json(self.folder / _VOCABULARY)

    @property
    def num_shards(self) -> int:
        return -(-(len(self.layout.window_edges) - 1) // self.windows_per_shard)

    def shard_path(self, shard: int) -> Path:
        return self.folder / f"shard-{shard:06d}.safetensors"

    def shard_edges(self, shard: int) -> Int[np.ndarray, " windows+1"]:
        """The rows of the store at which a shard's windows begin and end."""
        first = shard * self.windows_per_shard
        return self.layout.window_edges[first : first + self.windows_per_shard + 1]

    def write_shard(self, shard: int, activations: Float[np.ndarray, "N d"], token_ids: Int[np.ndarray, " N"]) -> None:
        edges = self.shard_edges(shard)
        rows = np.arange(edges[0], edges[-1])
        activations = activations.astype(DTYPE, copy=False)
        ids = token_ids, self.layout.documents_at(rows), self.layout.positions_at(rows)
        checksums = [_checksum(activations[start:stop]) for start, stop in itertools.pairwise(edges - edges[0])]
        tensors = {name: values.astype(np.int32) for name, values in zip(_ID_ARRAYS, ids, strict=True)}
        tensors |= {"activations": activations, "checksums": np.array(checksums, np.uint32)}
        files.write_tensors(self.shard_path(shard), tensors)

    def unwritten_shards(self) -> list[int]:
        """The shards that are missing or truncated."""
        return [shard for shard in range(self.num_shards) if not self._is_whole(shard)]

    def check_complete(self) -> None:
        advice = "Run the same `bsf harvest` command again to finish it."
        if not self.has_index:
            raise BsfError(f"The store {self.folder} is unfinished. {advice}")
        if unwritten := self.unwritten_shards():
            raise BsfError(
                f"The store {self.folder} has {len(unwritten)} of {self.num_shards} shards missing or truncated, "
                f"the first being {self.shard_path(unwritten[0]).name}. {advice}"
            )

    def _is_whole(self, shard: int) -> bool:
        edges = self.shard_edges(shard)
        try:
            with files.open_tensors(self.shard_path(shard)) as tensors:
                return tensors.get_slice("activations").get_shape() == [edges[-1] - edges[0], self.contents.width]
        except BsfError:
            return False

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """The rows of some windows, in the order given: `activations`, `token_ids`, `document_ids` or `positions`."""
        edges = self.layout.window_edges
        places = edges_of(edges[windows + 1] - edges[windows])
        is_activations = name == "activations"
        rows = np.empty((places[-1], self.contents.width), DTYPE) if is_activations else np.empty(places[-1], np.int32)
        for shard, members in itertools.groupby(np.argsort(windows), lambda i: windows[i] // self.windows_per_shard):
            with files.open_tensors(self.shard_path(shard)) as tensors:
                stored, checksums = tensors.get_slice(name), tensors.get_tensor("checksums")
                offsets = self.shard_edges(shard) - self.shard_edges(shard)[0]
                for i in members:
                    window = windows[i] % self.windows_per_shard
                    rows[places[i] : places[i + 1]] = piece = stored[int(offsets[window]) : int(offsets[window + 1])]
                    if is_activations and _checksum(piece) != checksums[window]:
                        raise BsfError(
                            f"{self.shard_path(shard)} is damaged: it fails its checksum. "
                            "Delete it, and run the same `bsf harvest` command again."
                        )
        return rows


def _checksum(activations: Float[np.ndarray, "N d"]) -> int:
    return zlib.crc32(activations.view(np.uint8).data)
