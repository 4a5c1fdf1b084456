"""Users' own activations: files of shape [N, d] or [sequences, T, d], read as one long array."""

import itertools
import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, is_remote
from bsf_jax.formats.windows import edges_of
from bsf_jax.place import place_of_hook
from bsf_jax.readers.array_files import is_array_file, is_ids_file, open_array_file
from bsf_jax.readers.finding import find_files
from bsf_jax.readers.scratch import Scratch

CHUNK_ROWS = 128
_SCAN_BYTES = 2**25
_LONGEST_SEQUENCE = 2**13  # that is kept together. A held-out part would have too few of any longer ones.


class Arrays:
    """Files of activations, read in chunks of up to `CHUNK_ROWS` rows. No chunk spans two files.

    Attributes:
        paths: The files, in the order of their rows.
        width: d.
        dtype: The type that rows are read as.
        file_edges: The rows at which the files begin and end.
        chunk_edges: The rows at which the chunks begin and end.
        chunk_sequences: For each chunk, the first row of the sequence in which it begins.
        sequence_length: The longest T of the files of shape [sequences, T, d], or 0 if there is none.
        place: The layer and the kind of site, if the tensors are named after a TransformerLens hook.
        has_token_ids: Whether any file has token ids.
    """

    def __init__(self, patterns: Sequence[PathLike]):
        for pattern in filter(is_remote, patterns):
            raise BsfError(f"{pattern} is not a store. Only stores are read from a bucket: mount or copy other files.")
        found = find_files(patterns, is_array_file, "files of activations, and is not a store", train_only=True)
        self.paths = [path for path in found if not is_ids_file(path)]
        if not self.paths:
            raise BsfError(f"{found[0]} holds token ids. Name the file of activations that they belong to.")
        self._scratch = Scratch()
        self.has_token_ids = False
        shapes = []
        dtypes = set()
        names = set()
        with left_out.Counts() as counts:
            for path in tqdm(self.paths, desc="Opening the arrays", unit="file", delay=2, leave=False):
                rows = open_array_file(path, self._scratch)
                shapes.append(rows.tensor.shape)
                dtypes.add(rows.tensor.dtype)
                names.add(rows.name)
                self.has_token_ids |= rows.token_ids is not None
                for name in rows.unread:
                    counts.add("tensor", "another in its file is the activations", f"{name!r} in {path}")

        self.width: int = shapes[0][-1]
        for path, shape in zip(self.paths, shapes, strict=True):
            if shape[-1] != self.width:
                raise BsfError(f"{path} has width {shape[-1]}, and {self.paths[0]} has width {self.width}.")
        self.dtype = _common_type(dtypes)
        self.place = _common_place(names)
        self.sequence_length: int = max((shape[1] for shape in shapes if len(shape) == 3), default=0)
        self.file_edges = edges_of(np.array([math.prod(shape[:-1]) for shape in shapes]))
        starts = [np.arange(start, stop, CHUNK_ROWS) for start, stop in itertools.pairwise(self.file_edges)]
        self.chunk_edges = np.append(np.concatenate(starts), self.file_edges[-1])
        self.chunk_sequences = np.concatenate(list(map(_sequence_starts, starts, shapes)))

    def read(self, chunks: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows of some chunks, in the order given."""
        return self.read_ranges(self.chunk_edges[chunks], self.chunk_edges[chunks + 1])

    def read_ranges(self, starts: Int[np.ndarray, " n"], stops: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        """Returns the rows from each start up to its stop, joined. No range may span two files."""
        output_edges = edges_of(stops - starts)
        owners = np.searchsorted(self.file_edges, starts, side="right") - 1
        rows = np.empty((output_edges[-1], self.width), self.dtype)
        for owner in np.unique(owners):
            array = open_array_file(self.paths[owner], self._scratch)
            first = self.file_edges[owner]
            for i in np.flatnonzero(owners == owner):
                rows[output_edges[i] : output_edges[i + 1]] = array[starts[i] - first : stops[i] - first]
        return rows

    def token_ids(self, file: int) -> tuple[Int[np.ndarray, "*sequences T"], Bool[np.ndarray, "*sequences T"]]:
        """Returns a file's token ids, and which of them its attention mask keeps."""
        path = self.paths[file]
        rows = open_array_file(path, self._scratch)
        shape = tuple(rows.tensor.shape)
        if rows.token_ids is None:
            raise BsfError(f"{path} has no token ids, and other files do. Give them in all of the files, or in none.")
        if tuple(rows.token_ids.shape) != shape[:-1]:
            raise BsfError(f"{path} has activations of shape {shape}, and token ids of shape {rows.token_ids.shape}.")
        is_token = np.ones(shape[:-1], bool) if rows.attention_mask is None else rows.attention_mask[:] != 0
        return np.asarray(rows.token_ids[:]), np.asarray(is_token)

    def checksum(self, file: int, on_rows: Callable[[int], object]) -> int:
        """Reads a whole file, refuses NaN and inf, and returns its checksum. `on_rows` is told of the rows read."""
        path = self.paths[file]
        checksum = 0
        step = max(1, _SCAN_BYTES // (self.width * self.dtype.itemsize))
        for start in range(0, self.file_edges[file + 1] - self.file_edges[file], step):
            # Mapped afresh, so that the pages already read do not pile up in this process.
            with np.errstate(over="ignore"):
                rows = np.ascontiguousarray(open_array_file(path, self._scratch)[start : start + step], self.dtype)
            finite = np.isfinite(rows).all(axis=1)
            if not finite.all():
                raise BsfError(f"{path} has NaN or inf in row {start + finite.argmin()}.")
            checksum = zlib.crc32(rows.view(np.uint8).data, checksum)
            on_rows(len(rows))
        return checksum


def _sequence_starts(chunk_starts: Int[np.ndarray, " chunks"], shape: tuple[int, ...]) -> Int[np.ndarray, " chunks"]:
    """Returns the first row of the sequence in which each chunk of a file begins. With no sequences, it is its own."""
    length = shape[1] if len(shape) == 3 and shape[1] <= _LONGEST_SEQUENCE else 1
    return chunk_starts - (chunk_starts - chunk_starts[:1]) % length


def _common_type(dtypes: set[np.dtype]) -> np.dtype:
    """Files that all have one 16-bit type keep it. Anything else is read as float32."""
    first, *others = dtypes
    return np.dtype(first.type if not others and first.itemsize == 2 else np.float32)


def _common_place(names: set[str]) -> tuple[int, str] | None:
    output_edges = {place for name in names if (place := place_of_hook(name))}
    if len(output_edges) > 1:
        raise BsfError(f"The files hold activations of different sites: {', '.join(sorted(names))}.")
    return output_edges.pop() if output_edges else None
