"""The sparse codes that `bsf encode` writes. `docs/formats.md` describes the files."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files
from bsf_jax.formats.shards import VOCABULARY, ShardedFolder
from bsf_jax.formats.windows import edges_of

FORMAT_VERSION = 1
HEADER = "codes.json"
DICTIONARY = "dictionary"
NEIGHBOURS = "neighbours.safetensors"
EFFECTS = "effects.safetensors"
PICTURES = "pictures.safetensors"
OUTPUTS = (
    DICTIONARY,
    NEIGHBOURS,
    EFFECTS,
    PICTURES,
    documents.DOCUMENTS,
    documents.INDEX,
    VOCABULARY,
    "codes-*.safetensors",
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
        """Packs the `codes` of the rows that are `kept`. Any `ids` are all rows' token ids, documents and positions."""
        ids = ids or (np.full(len(kept), -1),) * 3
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


class CodesFolder(ShardedFolder):
    """Reads and writes a folder of codes, a shard at a time."""

    command = "bsf encode"
    shard_prefix = "codes"

    def __init__(self, folder: Path):
        if not (folder / HEADER).exists():
            raise BsfError(f"{folder} has no {HEADER}. Give the folder that `bsf encode` writes, which is its --out.")
        self.folder = folder
        self.header = files.read_versioned(folder / HEADER, FORMAT_VERSION)
        self.num_shards = self.header["shards"]

    @classmethod
    def create(cls, folder: Path, header: dict[str, Any]) -> "CodesFolder":
        """Writes the header, and opens the folder."""
        files.write_json(folder / HEADER, {"format_version": FORMAT_VERSION} | header)
        return cls(folder)

    def write(self, shard: int, codes: PackedCodes) -> None:
        """Writes one shard."""
        files.write_tensors(self.shard_path(shard), {name: getattr(codes, name) for name in _ARRAYS})

    def load(self, fits: Callable[[int, int], bool]) -> PackedCodes:
        """Reads the first shard, and further ones for as long as `fits(rows, entries)` is true of the total."""
        self.check_complete()
        buffers = {name: bytearray() for name in _ARRAYS}  # they grow in place; joining arrays would hold them twice
        rows = entries = 0
        for shard in range(self.num_shards):
            arrays = files.read_tensors(self.shard_path(shard), *_ARRAYS)
            rows += len(arrays["counts"])
            entries += len(arrays["blocks"])
            if shard > 0 and not fits(rows, entries):
                break
            for name, array in arrays.items():
                buffers[name] += array.tobytes()
        flat = {name: np.frombuffer(buffers[name], array.dtype) for name, array in arrays.items()}
        return PackedCodes(**{name: flat[name].reshape(-1, *array.shape[1:]) for name, array in arrays.items()})
