"""The sparse codes that `bsf encode` writes. `docs/formats.md` describes the files."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, paths, store, tensor_header
from bsf_jax.formats.text import Document
from bsf_jax.formats.token_codes import Codes
from bsf_jax.formats.windows import edges_of

FORMAT_VERSION = 1
HEADER = "codes.json"
DICTIONARY = "dictionary"
NEIGHBOURS = "neighbours.safetensors"
OUTPUTS = (DICTIONARY, NEIGHBOURS, documents.DOCUMENTS, documents.INDEX, store.VOCABULARY, "codes-*.safetensors")


@dataclasses.dataclass(frozen=True, eq=False)
class PackedCodes:
    """A row for each token, and an entry for each block that is active for one, in the order of the rows."""

    counts: Int[np.ndarray, " N"]  # of each row's entries
    blocks: Int[np.ndarray, " entries"]
    coordinates: Float[np.ndarray, "entries b"]
    kept: Bool[np.ndarray, " N"]  # a masked token has a row, and no entries
    token_ids: Int[np.ndarray, " N"]  # these three are -1 for users' arrays
    document_ids: Int[np.ndarray, " N"]
    positions: Int[np.ndarray, " N"]

    @classmethod
    def pack(cls, codes: Codes, kept: Bool[np.ndarray, " N"], *ids: Int[np.ndarray, " N"]) -> "PackedCodes":
        """`codes` are those of the tokens that are kept."""
        is_active, counts = codes.blocks >= 0, np.zeros(len(kept), np.int32)
        counts[kept] = is_active.sum(1)
        entries = codes.blocks[is_active].astype(np.int32), codes.coordinates[is_active]
        return cls(counts, *entries, kept, *(np.asarray(each, np.int32) for each in ids))

    @classmethod
    def join(cls, parts: Sequence["PackedCodes"]) -> "PackedCodes":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS))

    @functools.cached_property
    def edges(self) -> Int[np.ndarray, " N+1"]:
        return edges_of(self.counts)


_ARRAYS = [field.name for field in dataclasses.fields(PackedCodes)]


class CodesFolder:
    def __init__(self, folder: Path):
        if not (folder / HEADER).exists():
            raise BsfError(f"{folder} has no {HEADER}. `bsf encode` writes one.")
        self.folder, self.header = folder, files.read_versioned(folder / HEADER, FORMAT_VERSION)

    @classmethod
    def create(cls, folder: Path, header: dict[str, Any]) -> "CodesFolder":
        files.write_json(folder / HEADER, {"format_version": FORMAT_VERSION} | header)
        return cls(folder)

    def write(self, shard: int, codes: PackedCodes) -> None:
        files.write_tensors(self._path(shard), {name: getattr(codes, name) for name in _ARRAYS})

    def unwritten_shards(self) -> list[int]:
        """Returns the shards that are missing or truncated."""
        present = set(paths.names_in(self.folder))
        shards = map(self._path, range(self.header["shards"]))
        return [i for i, path in enumerate(shards) if not (path.name in present and tensor_header.is_whole(path))]

    def shards(self) -> Iterator[PackedCodes]:
        """Yields each shard's codes, in order."""
        self._check_complete()
        return map(self._read, range(self.header["shards"]))

    def load(self, fits: Callable[[int, int], bool]) -> PackedCodes:
        """Reads shards into one set of arrays, for as long as `fits(rows, entries)`. It always reads the first."""
        self._check_complete()
        shapes: list[dict[str, tuple[int, ...]]] = []
        totals = collections.Counter[str]()
        for shard in range(self.header["shards"]):
            shape = {name: place.shape for name, place in tensor_header.read_header(self._path(shard)).items()}
            if shapes and not fits(totals["counts"] + shape["counts"][0], totals["blocks"] + shape["blocks"][0]):
                break
            shapes.append(shape)
            totals.update({name: shape[name][0] for name in _ARRAYS})
        arrays: dict[str, np.ndarray] = {}
        filled = collections.Counter[str]()
        for codes in map(self._read, range(len(shapes))):
            for name in _ARRAYS:
                part = getattr(codes, name)
                if name not in arrays:
                    arrays[name] = np.empty((totals[name], *part.shape[1:]), part.dtype)
                arrays[name][filled[name] : filled[name] + len(part)] = part
                filled[name] += len(part)
        return PackedCodes(**arrays)

    def documents(self) -> list[Document]:
        """Returns the documents in the order of their ids."""
        return [stored.document for stored in documents.read_all(self.folder)] if self.header["has_text"] else []

    def vocabulary(self) -> list[str]:
        return files.read_json(self.folder / store.VOCABULARY) if self.header["has_text"] else []

    def _check_complete(self) -> None:
        if unwritten := self.unwritten_shards():
            raise BsfError(
                f"{self.folder} lacks {len(unwritten)} of its shards, which are missing or truncated. "
                "Run the same `bsf encode` command again."
            )

    def _read(self, shard: int) -> PackedCodes:
        return PackedCodes(**files.read_tensors(self._path(shard), *_ARRAYS))

    def _path(self, shard: int) -> Path:
        return self.folder / f"codes-{shard:06d}.safetensors"
