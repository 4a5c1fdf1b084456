"""Recognises the data that a dictionary was trained on, wherever it turns up.

A source is made of parts: documents, or the chunks of arrays. A part is known by its hash, and by marks that survive
some changes to it. A document's marks are hashes of stretches of its tokens. A chunk's are the hashes of its rows.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt64

from bsf_jax import left_out
from bsf_jax.corpus.hashes import NOTHING, is_among, scramble
from bsf_jax.data.sources import Split, whole
from bsf_jax.formats.dictionary import TrainedOn

_MOST_NEAR_COPIES = 3


def hashes_of(training: Split) -> TrainedOn:
    """Returns the hashes and marks of a training part. Every host must call it at the same point."""
    source = training.source
    parts = source.parts(whole(source).chunks, None)
    is_trained = np.zeros(len(parts.hashes), bool)
    is_trained[parts.of_chunk[training.chunks]] = True
    # A mark that many different parts have, such as a long system prompt or BOS's row, tells nothing. A few documents
    # that share one are near copies, but any two windows that open with the same token have a row in common.
    most_owners = _MOST_NEAR_COPIES if source.text else 1
    _, distinct = np.unique(parts.marks + scramble(parts.hashes)[parts.of_mark], return_index=True)
    marks, counts = np.unique(parts.marks[distinct], return_counts=True)
    telling = np.intersect1d(marks[counts <= most_owners], parts.marks[is_trained[parts.of_mark]])
    return TrainedOn(source.unit, np.union1d(parts.hashes[is_trained], telling))


def known_hashes(trained_on: Sequence[TrainedOn], unit: str) -> UInt64[np.ndarray, " n"]:
    """Returns all the hashes for parts of one kind, rising."""
    return np.sort(np.concatenate([NOTHING, *(each.hashes for each in trained_on if each.unit == unit)]), kind="stable")


def unseen_part(split: Split, trained_on: Sequence[TrainedOn], cause: str) -> Split:
    """Leaves out the parts that are in any of `trained_on`, and reports them. Every host must call it."""
    source = split.source
    known = known_hashes(trained_on, source.unit)
    if not len(known):
        return split
    parts = source.parts(split.chunks, known)
    is_in_split = np.zeros(len(parts.hashes), bool)
    is_in_split[parts.of_chunk] = True
    marks = np.flatnonzero(is_in_split[parts.of_mark])
    is_trained = is_among(parts.hashes, known)
    is_trained[parts.of_mark[marks[is_among(parts.marks[marks], known)]]] = True
    is_dropped = is_trained[parts.of_chunk]
    left_out.report(len(np.unique(parts.of_chunk[is_dropped])), source.unit, cause)
    return Split(source, split.chunks[~is_dropped])
