"""One file of a store. It is safetensors, read by byte ranges, since the library cannot read part of a remote file."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from jaxtyping import Float, Int, UInt32
from zlib_ng import zlib_ng

from bsf_jax.errors import Damaged
from bsf_jax.formats import files, tensor_header
from bsf_jax.formats.paths import read_into

# bfloat16 has float32's range. Some models' residuals pass float16's limit of 65,504.
DTYPE = np.dtype(ml_dtypes.bfloat16)
ID_ARRAYS = ("token_ids", "document_ids", "positions")


class Shard:
    """Some windows of a store: their activations, their ids, and a checksum for each window."""

    def __init__(self, path: Path, window_edges: Int[np.ndarray, " windows+1"]):
        self.path = path
        self._edges = window_edges - window_edges[0]

    def write(self, activations: Float[np.ndarray, "N d"], ids: Mapping[str, Int[np.ndarray, " N"]]) -> None:
        """Writes the file. `ids` has an array for each of `ID_ARRAYS`."""
        activations = activations.astype(DTYPE, copy=False)
        tensors = {name: ids[name].astype(np.int32) for name in ID_ARRAYS}
        checksums = _checksums(np.split(activations, self._edges[1:-1]))
        files.write_tensors(self.path, tensors | {"activations": activations, "checksums": checksums})

    def read(self, name: str, first: int, windows: Sequence[np.ndarray]) -> None:
        """Fills `windows` with the rows of consecutive windows, from `first` on."""
        row_bytes = windows[0][0].nbytes
        self._fill(name, int(self._edges[first]) * row_bytes, windows)
        if name == "activations" and (_checksums(windows) != self._stored_checksums[first:][: len(windows)]).any():
            raise self._damaged("it fails its checksum")

    @functools.cached_property
    def _places(self) -> dict[str, tensor_header.TensorPlace]:
        try:
            return tensor_header.read_header(self.path)
        except (Damaged, FileNotFoundError):
            raise self._damaged("it is missing or truncated, or its header cannot be read") from None

    @functools.cached_property
    def _stored_checksums(self) -> UInt32[np.ndarray, " windows"]:
        checksums = np.empty(len(self._edges) - 1, np.uint32)
        self._fill("checksums", 0, [checksums])
        return checksums

    def _fill(self, name: str, offset: int, arrays: Sequence[np.ndarray]) -> None:
        if name not in self._places:
            raise self._damaged(f"it has no {name}")
        _, _, start, stop = self._places[name]
        wanted = sum(array.nbytes for array in arrays)
        found = read_into(self.path, start + offset, [_bytes_of(array) for array in arrays])
        if found < wanted or start + offset + wanted > stop:
            raise self._damaged("it is truncated")

    def _damaged(self, symptom: str) -> Damaged:
        return Damaged(f"{self.path} is damaged: {symptom}. Delete it, and run the same `bsf harvest` command again.")


def _checksums(windows: Sequence[Float[np.ndarray, "rows d"]]) -> UInt32[np.ndarray, " windows"]:
    """zlib-ng gives zlib's CRC-32 several times sooner."""
    return np.array([zlib_ng.crc32(_bytes_of(window)) for window in windows], np.uint32)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.view(np.uint8).data.cast("B")
