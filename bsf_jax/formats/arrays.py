"""Users' own activations: files of shape [N, d] or [sequences, T, d], read as one long array."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.array_files import is_array_file, open_rows
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.paths import PathLike, is_remote
from bsf_jax.formats.scratch import Scratch
from bsf_jax.formats.windows import edges_of

CHUNK_ROWS = 128
_SCAN_BYTES = 2**25


class Arrays:
    """Reads chunks of up to `CHUNK_ROWS` rows. No chunk spans two files."""

    def __init__(self, patterns: Sequence[PathLike]):
        for pattern in filter(is_remote, patterns):
            raise BsfError(f"{pattern} is not a store. Only stores are read from a bucket: mount or copy other files.")
        self.paths = find_files(patterns, is_array_file, "files of activations, and is not a store", train_only=True)
        self._scratch = Scratch()
        shapes = []
        dtypes = []
        with left_out.Counts() as counts:
            for path in tqdm(self.paths, desc="Opening the arrays", unit="file", delay=2, leave=False):
                rows = open_rows(path, self._scratch)
                shapes.append(rows.shape)
                dtypes.append(rows.tensor.dtype)
                for name in rows.unread:
                    counts.add("tensor", "another in its file is the activations", f"{name!r} in {path}")
        self.width: int = shapes[0][1]
        for path, shape in zip(self.paths, shapes, strict=True):
            if shape[1] != self.width:
                raise BsfError(f"{path} has width {shape[1]}, and {self.paths[0]} has width {self.width}.")
        self.dtype = np.dtype(dtypes[0].type if len(set(dtypes)) == 1 and dtypes[0].itemsize == 2 else np.float32)
        self.file_edges = edges_of(np.array([shape[0] for shape in shapes]))
        starts = [
            np.arange(start, start + shape[0], CHUNK_ROWS)
            for start, shape in zip(self.file_edges, shapes, strict=False)
        ]
        self.chunk_edges = np.append(np.concatenate(starts), self.file_edges[-1])

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""
        starts = self.chunk_edges[chunks]
        stops = self.chunk_edges[chunks + 1]
        places = edges_of(stops - starts)
        owners = np.searchsorted(self.file_edges, starts, side="right") - 1
        rows = np.empty((places[-1], self.width), self.dtype)
        for owner in np.unique(owners):
            array = open_rows(self.paths[owner], self._scratch)
            first = self.file_edges[owner]
            for i in np.flatnonzero(owners == owner):
                rows[places[i] : places[i + 1]] = array[starts[i] - first : stops[i] - first]
        return rows

    def checksum(self, file: int, on_rows: Callable[[int], object]) -> int:
        """Reads a whole file, refuses NaN and inf, and returns its checksum. `on_rows` is told of the rows read."""
        path = self.paths[file]
        checksum = 0
        step = max(1, _SCAN_BYTES // (self.width * self.dtype.itemsize))
        for start in range(0, self.file_edges[file + 1] - self.file_edges[file], step):
            # Mapped afresh, so that the pages already read do not pile up in this process.
            with np.errstate(over="ignore"):
                rows = np.ascontiguousarray(open_rows(path, self._scratch)[start : start + step], self.dtype)
            finite = np.isfinite(rows).all(axis=1)
            if not finite.all():
                raise BsfError(f"{path} has NaN or inf in row {start + finite.argmin()}.")
            checksum = zlib.crc32(rows.view(np.uint8).data, checksum)
            on_rows(len(rows))
        return checksum
