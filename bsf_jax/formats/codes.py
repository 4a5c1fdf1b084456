"""The sparse codes that `bsf encode` writes. `docs/formats.md` describes the files."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, paths, store, tensor_header
from bsf_jax.formats.documents import Document
from bsf_jax.formats.windows import edges_of

FORMAT_VERSION = 1
HEADER = "codes.json"
DICTIONARY = "dictionary"
NEIGHBOURS = "neighbours.safetensors"
EFFECTS = "effects.safetensors"
PICTURES = "pictures.safetensors"
OUTPUTS = (
    *(DICTIONARY, NEIGHBOURS, EFFECTS, PICTURES),
    *(documents.DOCUMENTS, documents.INDEX, store.VOCABULARY, "codes-*.safetensors"),
)


class Effects(NamedTuple):
    """The token ids that a few directions in each block promote and suppress most, by the logit lens.

    The directions are the block's mean direction and then its first axes, in its orthonormal coordinates. A direction
    that the block lacks is all zeros.
    """

    directions: Float[np.ndarray, "G directions b"]
    promoted: Int[np.ndarray, "G directions count"]
    suppressed: Int[np.ndarray, "G directions count"]


@dataclasses.dataclass(frozen=True, eq=False)
class PackedCodes:
    """Codes with no padding. Each token has a row, and each of its active blocks has an entry, in the rows' order."""

    counts: Int[np.ndarray, " N"]  # how many entries each row has
    blocks: Int[np.ndarray, " entries"]
    coordinates: Float[np.ndarray, "entries b"]
    kept: Bool[np.ndarray, " N"]  # false for a masked token, which has a row and no entries
    token_ids: Int[np.ndarray, " N"]  # these three are -1 for bare arrays of activations
    document_ids: Int[np.ndarray, " N"]
    positions: Int[np.ndarray, " N"]

    @classmethod
    def pack(cls, codes: Codes, kept: Bool[np.ndarray, " N"], *ids: Int[np.ndarray, " N"]) -> "PackedCodes":
        """Packs the `codes` of the rows that are `kept`. `ids` are all rows' token ids, document ids and positions."""
        is_active = codes.blocks >= 0
        counts = np.zeros(len(kept), np.int32)
        counts[kept] = is_active.sum(1)
        blocks = codes.blocks[is_active].astype(np.int32)
        return cls(counts, blocks, codes.coordinates[is_active], kept, *(np.asarray(each, np.int32) for each in ids))

    @classmethod
    def join(cls, parts: Sequence["PackedCodes"]) -> "PackedCodes":
        """Returns the rows of all the parts, one part after another."""
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS))

    @functools.cached_property
    def edges(self) -> Int[np.ndarray, " N+1"]:
        """Row i has the entries from `edges[i]` up to `edges[i + 1]`."""
        return edges_of(self.counts)


_ARRAYS = [field.name for field in dataclasses.fields(PackedCodes)]


class CodesFolder:
    """Reads and writes a folder of codes, a shard at a time."""

    def __init__(self, folder: Path):
        if not (folder / HEADER).exists():
            raise BsfError(f"{folder} has no {HEADER}. `bsf encode` writes one.")
        self.folder = folder
        self.header = files.read_versioned(folder / HEADER, FORMAT_VERSION)

    @classmethod
    def create(cls, folder: Path, header: dict[str, Any]) -> "CodesFolder":
        """Writes the header, and opens the folder."""
        files.write_json(folder / HEADER, {"format_version": FORMAT_VERSION} | header)
        return cls(folder)

    def write(self, shard: int, codes: PackedCodes) -> None:
        """Writes one shard."""
        files.write_tensors(self._path(shard), {name: getattr(codes, name) for name in _ARRAYS})

    def unwritten_shards(self) -> list[int]:
        """Returns the shards that are missing or truncated."""
        present = set(paths.names_in(self.folder))

        def is_written(shard: int) -> bool:
            return self._path(shard).name in present and tensor_header.is_whole(self._path(shard))

        return [shard for shard in range(self.header["shards"]) if not is_written(shard)]

    def load(self, fits: Callable[[int, int], bool]) -> PackedCodes:
        """Reads the first shard, and further ones for as long as `fits(rows, entries)` is true of the total.

        The arrays are allocated once and filled in, because joining the shards would hold them twice.
        """
        if unwritten := self.unwritten_shards():
            raise BsfError(
                f"{self.folder} lacks {len(unwritten)} of its shards, which are missing or truncated. "
                "Run the same `bsf encode` command again."
            )
        shards, lengths = self._measure(fits)
        arrays: dict[str, np.ndarray] = {}
        filled = collections.Counter[str]()
        for shard in range(shards):
            for name, part in files.read_tensors(self._path(shard), *_ARRAYS).items():
                if name not in arrays:
                    arrays[name] = np.empty((lengths[name], *part.shape[1:]), part.dtype)
                arrays[name][filled[name] : filled[name] + len(part)] = part
                filled[name] += len(part)
        return PackedCodes(**arrays)

    def documents(self) -> list[Document]:
        """Returns the documents in the order of their ids."""
        return [stored.document for stored in documents.read_all(self.folder)]

    def vocabulary(self) -> list[str]:
        """Returns the text of each token id."""
        return files.read_json(self.folder / store.VOCABULARY)

    def _measure(self, fits: Callable[[int, int], bool]) -> tuple[int, collections.Counter[str]]:
        """Returns how many shards fit, and the length of each array in them all. It reads only their headers."""
        lengths = collections.Counter[str]()
        for shard in range(self.header["shards"]):
            header = tensor_header.read_header(self._path(shard))
            with_shard = lengths + collections.Counter({name: header[name].shape[0] for name in _ARRAYS})
            if shard > 0 and not fits(with_shard["counts"], with_shard["blocks"]):
                return shard, lengths
            lengths = with_shard
        return self.header["shards"], lengths

    def _path(self, shard: int) -> Path:
        return self.folder / f"codes-{shard:06d}.safetensors"
