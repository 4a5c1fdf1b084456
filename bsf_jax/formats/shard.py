"""One file of a store. It is safetensors, read by byte ranges, since the library cannot read part of a remote file."""

import functools
import itertools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from jaxtyping import Float, Int, UInt32

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.paths import read_range

# bfloat16 has float32's range. Some models' residuals pass float16's limit of 65,504.
DTYPE = np.dtype(ml_dtypes.bfloat16)
ID_ARRAYS = ("token_ids", "document_ids", "positions")
_LONGEST_HEADER = 4096


class Shard:
    def __init__(self, path: Path, window_edges: Int[np.ndarray, " windows+1"], width: int):
        self.path, self._edges, self._width = path, window_edges - window_edges[0], width

    def write(self, activations: Float[np.ndarray, "N d"], ids: Mapping[str, Int[np.ndarray, " N"]]) -> None:
        activations = activations.astype(DTYPE, copy=False)
        tensors = {name: ids[name].astype(np.int32) for name in ID_ARRAYS}
        checksums = _checksums(activations, self._edges)
        files.write_tensors(self.path, tensors | {"activations": activations, "checksums": checksums})

    def is_whole(self) -> bool:
        try:
            end = max(stop for _, stop in self._spans.values())
            return len(read_range(self.path, end - 1, end + 1)) == 1
        except BsfError:
            return False

    def read(self, name: str, first: int, stop: int) -> np.ndarray:
        """The rows of the windows from `first` up to `stop`."""
        edges = self._edges[first : stop + 1]
        if name != "activations":
            return self._elements(name, np.dtype(np.int32), edges[0], edges[-1])
        rows = self._elements(name, DTYPE, edges[0] * self._width, edges[-1] * self._width).reshape(-1, self._width)
        if (_checksums(rows, edges - edges[0]) != self._stored_checksums[first:stop]).any():
            raise self._damaged("it fails its checksum")
        return rows

    @functools.cached_property
    def _spans(self) -> dict[str, tuple[int, int]]:
        """The bytes of the file at which each tensor begins and ends."""
        try:
            head = read_range(self.path, 0, _LONGEST_HEADER)
            base = 8 + int.from_bytes(head[:8], "little")
            header = json.loads(head[8:base])
            offsets = {name: header[name]["data_offsets"] for name in ("activations", "checksums", *ID_ARRAYS)}
            return {name: (base + start, base + stop) for name, (start, stop) in offsets.items()}
        except (FileNotFoundError, ValueError, KeyError):
            raise self._damaged("its header cannot be read") from None

    @functools.cached_property
    def _stored_checksums(self) -> UInt32[np.ndarray, " windows"]:
        return self._elements("checksums", np.dtype(np.uint32), 0, len(self._edges) - 1)

    def _elements(self, name: str, dtype: np.dtype, first: int, stop: int) -> np.ndarray:
        start, end = (self._spans[name][0] + int(place) * dtype.itemsize for place in (first, stop))
        content = read_range(self.path, start, end)
        if len(content) < end - start or end > self._spans[name][1]:
            raise self._damaged("it is truncated")
        return np.frombuffer(content, dtype)

    def _damaged(self, symptom: str) -> BsfError:
        return BsfError(f"{self.path} is damaged: {symptom}. Delete it, and run the same `bsf harvest` command again.")


def _checksums(rows: Float[np.ndarray, "N d"], edges: Int[np.ndarray, " windows+1"]) -> UInt32[np.ndarray, " windows"]:
    windows = (rows[start:stop].view(np.uint8) for start, stop in itertools.pairwise(edges))
    return np.array([zlib.crc32(window.data) for window in windows], np.uint32)
