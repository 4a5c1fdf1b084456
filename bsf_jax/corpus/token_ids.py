"""Documents as token ids, laid out in windows."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from bsf_jax.formats.windows import Layout, edges_of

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


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The token ids of some documents, end to end, and where the documents and windows begin."""

    token_ids: Int[np.ndarray, " N"] | IdsOnDisk
    layout: Layout


def lay_out(documents: Sequence[Int[np.ndarray, " tokens"]], hashes: Sequence[bytes], context_length: int) -> Corpus:
    """Lays out documents that are in memory. A document's id is its place in `documents`."""
    document_hashes = np.frombuffer(b"".join(hashes), "<u8")
    lengths = np.array([len(document) for document in documents])
    order = np.argsort(document_hashes, kind="stable")
    order = order[lengths[order] > 0]
    layout = Layout(order, document_hashes[order], edges_of(lengths[order]), context_length)
    return Corpus(np.concatenate([documents[i] for i in order]), layout)
