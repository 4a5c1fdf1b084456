"""A sample's token ids, which stay on the disk."""

import itertools
import os
import weakref
from pathlib import Path

import numpy as np
from jaxtyping import Int

_MOST_ROWS_PER_READ = 2**24


class IdsOnDisk:
    """The int32 token ids that fill a file from the byte `start` on, indexed like an array.

    It reads just the rows asked for. A memory map would bring megabytes around each window into the process.
    """

    def __init__(self, path: Path, start: int):
        self._start = start
        self._descriptor = os.open(path, os.O_RDONLY)  # it stays valid even if the cache is deleted
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return (os.fstat(self._descriptor).st_size - self._start) // 4

    def __getitem__(self, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        token_ids = np.empty(len(rows), np.int32)
        # Rows that follow each other are read together.
        is_first = np.diff(rows, prepend=-2) != 1
        is_first[::_MOST_ROWS_PER_READ] = True
        for start, stop in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(rows)]):
            content = os.pread(self._descriptor, 4 * (stop - start), self._start + 4 * int(rows[start]))
            token_ids[start:stop] = np.frombuffer(content, np.int32)
        return token_ids
