"""How documents lie in a store or a stream: one row a token, cut into windows of the model's context."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Int, UInt64


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where documents and windows begin.

    Stores and streams keep documents in the order of their hashes, so that any stretch of them is a fair sample, and
    copies lie together.
    """

    document_ids: Int[np.ndarray, " documents"]
    document_hashes: UInt64[np.ndarray, " documents"]
    document_edges: Int[np.ndarray, " documents+1"]
    context_length: int
    # Hashes by which a document is recognised in another form, and the place above of the one that each belongs to.
    # Images and the first release's stores have none.
    marks: UInt64[np.ndarray, " marks"] | None = None
    mark_owners: Int[np.ndarray, " marks"] | None = None
    added_positions: int = 1  # of a window, which hold its delimiters

    @functools.cached_property
    def window_edges(self) -> Int[np.ndarray, " windows+1"]:
        """The rows at which windows begin and end. No window spans two documents, and delimiters get none."""
        stride = self.context_length - self.added_positions
        counts = -(-np.diff(self.document_edges) // stride)
        starts = np.repeat(self.document_edges[:-1], counts) + stride * ranges(np.zeros_like(counts), counts)
        return np.append(starts, self.document_edges[-1])

    def lengths_of(self, windows: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the number of rows in each of some windows."""
        return self.window_edges[windows + 1] - self.window_edges[windows]

    def clean_cuts(self) -> Int[np.ndarray, " cuts"]:
        """Returns the windows before which the rows can be cut, with no document or copy of one on both sides."""
        differs = self.document_hashes[1:] != self.document_hashes[:-1]
        return np.searchsorted(self.window_edges, self.document_edges[1:-1][differs])

    def first_windows(self) -> Int[np.ndarray, " documents+1"]:
        """Returns the window at which each document begins, and then the number of windows."""
        return np.searchsorted(self.window_edges, self.document_edges)

    def documents_at(self, rows: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """Returns the id of the document that each row belongs to."""
        return self.document_ids[np.searchsorted(self.document_edges, rows, side="right") - 1]

    def positions_at(self, rows: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """Returns each row's position among the rows of its window, counted from 1."""
        return rows - self.window_edges[np.searchsorted(self.window_edges, rows, side="right") - 1] + 1


def edges_of(lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n+1"]:
    """Returns where pieces of these lengths begin and end, if they are laid end to end.

    >>> edges_of(np.array([2, 3]))
    array([0, 2, 5])
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Int[np.ndarray, " n"], stops: Int[np.ndarray, " n"]) -> Int[np.ndarray, " N"]:
    """Returns `arange(start, stop)` for each pair, joined.

    >>> ranges(np.array([0, 7]), np.array([2, 10]))
    array([0, 1, 7, 8, 9])
    """
    edges = edges_of(stops - starts)
    return np.arange(edges[-1]) + np.repeat(starts - edges[:-1], stops - starts)


def runs_of(positions: Int[np.ndarray, " n"]) -> list[Int[np.ndarray, " run"]]:
    """Cuts rising positions wherever one is skipped.

    >>> runs_of(np.array([0, 1, 7]))
    [array([0, 1]), array([7])]
    """
    return np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
