"""Recognises the data that a dictionary was trained on, wherever it turns up.

A source is made of parts: documents, or the chunks of arrays. A part is known by its hash, and by marks that survive
some changes to it. A document's marks are hashes of stretches of its tokens. A chunk's are the hashes of its rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.corpus.hashes import NOTHING, hash_of, is_among, row_hashes, scramble
from bsf_jax.data.sources import Source, Split, SyntheticSource, TextSource, whole
from bsf_jax.devices import hosts
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.windows import edges_of

_CHUNKS_AT_ONCE = 32
_MOST_NEAR_COPIES = 3
# Of large arrays, only some rows are marks: about so many in all, and at least one in so many.
_MARKED_ROWS = 2**18
_MOST_ROWS_PER_MARK = 64


class _Parts(NamedTuple):
    hashes: UInt64[np.ndarray, " parts"]
    of_chunk: Int[np.ndarray, " chunks"]  # the part that each chunk of the split belongs to
    marks: UInt64[np.ndarray, " marks"]
    of_mark: Int[np.ndarray, " marks"]


def unit_of(source: Source) -> str:
    """Returns what the source's parts are. Only parts of one kind can be compared."""
    if isinstance(source, TextSource):
        return "document"
    return "synthetic chunk" if isinstance(source, SyntheticSource) else "chunk"


def hashes_of(training: Split) -> TrainedOn:
    """Returns the hashes and marks of a training part. Every host must call it at the same point."""
    parts = _parts(whole(training.source), None)
    is_trained = np.zeros(len(parts.hashes), bool)
    is_trained[parts.of_chunk[training.chunks]] = True
    # A mark that many different parts have, such as a long system prompt or BOS's row, tells nothing. A few documents
    # that share one are near copies, but any two windows that open with the same token have a row in common.
    most_owners = _MOST_NEAR_COPIES if isinstance(training.source, TextSource) else 1
    _, distinct = np.unique(parts.marks + scramble(parts.hashes)[parts.of_mark], return_index=True)
    marks, counts = np.unique(parts.marks[distinct], return_counts=True)
    telling = np.intersect1d(marks[counts <= most_owners], parts.marks[is_trained[parts.of_mark]])
    return TrainedOn(unit_of(training.source), np.union1d(parts.hashes[is_trained], telling))


def known_hashes(trained_on: Sequence[TrainedOn], unit: str) -> UInt64[np.ndarray, " n"]:
    """Returns all the hashes for parts of one kind, rising."""
    return np.sort(np.concatenate([NOTHING, *(each.hashes for each in trained_on if each.unit == unit)]), kind="stable")


def unseen_part(split: Split, trained_on: Sequence[TrainedOn], cause: str) -> Split:
    """Leaves out the parts that are in any of `trained_on`, and reports them. Every host must call it."""
    unit = unit_of(split.source)
    known = known_hashes(trained_on, unit)
    if not len(known):
        return split
    parts = _parts(split, known)
    is_asked = np.zeros(len(parts.hashes), bool)
    is_asked[parts.of_chunk] = True
    marks = np.flatnonzero(is_asked[parts.of_mark])
    is_seen = is_among(parts.hashes, known)
    is_seen[parts.of_mark[marks[is_among(parts.marks[marks], known)]]] = True
    is_dropped = is_seen[parts.of_chunk]
    left_out.report(len(np.unique(parts.of_chunk[is_dropped])), unit, cause)
    return Split(split.source, split.start, split.stop, split.chunks[~is_dropped]) if is_dropped.any() else split


def _parts(split: Split, known: UInt64[np.ndarray, " n"] | None) -> _Parts:
    source = split.source
    chunks = split.chunks
    if isinstance(source, TextSource):
        layout = source.windows.layout
        of_chunk = np.searchsorted(layout.first_windows(), chunks, side="right") - 1
        if layout.marks is None or layout.mark_owners is None:
            return _Parts(layout.document_hashes, of_chunk, NOTHING, np.empty(0, int))
        return _Parts(layout.document_hashes, of_chunk, layout.marks, layout.mark_owners)
    if isinstance(source, SyntheticSource):
        hashes = scramble(chunks.astype(np.uint64) + np.uint64(hash_of(source.recipe.encode())))
        return _Parts(hashes, np.arange(len(chunks)), NOTHING, np.empty(0, int))
    return _parts_of_arrays(source, chunks, known)


def _parts_of_arrays(source: Source, chunks: Int[np.ndarray, " n"], known: UInt64[np.ndarray, " m"] | None) -> _Parts:
    """Each host hashes a share of the chunks. The marks are the rows that are `known`, or else a regular sample."""
    groups = np.split(np.arange(len(chunks)), range(_CHUNKS_AT_ONCE, len(chunks), _CHUNKS_AT_ONCE))
    rows_per_mark = int(np.clip(source.chunk_edges[-1] // _MARKED_ROWS, 1, _MOST_ROWS_PER_MARK))

    def hash_my_share() -> dict[str, list[int]]:
        found: dict[str, list[int]] = {"numbers": [], "hashes": [], "marks": [], "of_mark": []}
        for group in tqdm(hosts.my_share(groups), desc="Hashing the arrays", unit="batch", delay=2, leave=False):
            rows = row_hashes(source.read(chunks[group]))
            lengths = source.chunk_edges[chunks[group] + 1] - source.chunk_edges[chunks[group]]
            is_mark = rows % rows_per_mark == 0 if known is None else is_among(rows, known)
            found["numbers"] += group.tolist()
            found["hashes"] += np.add.reduceat(scramble(rows), edges_of(lengths)[:-1]).tolist()
            found["marks"] += rows[is_mark].tolist()
            found["of_mark"] += group.repeat(lengths)[is_mark].tolist()
        return found

    shares = hosts.gather(hash_my_share)

    def joined(name: str) -> UInt64[np.ndarray, " n"]:
        return np.concatenate([np.array(share[name], np.uint64) for share in shares])

    hashes = joined("hashes")[np.argsort(joined("numbers"))]
    return _Parts(hashes, np.arange(len(chunks)), joined("marks"), joined("of_mark").astype(int))
