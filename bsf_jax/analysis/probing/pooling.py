"""Makes examples of some tokens' codes: one of each token, or one of each span."""

import dataclasses

import numpy as np
from jaxtyping import Int

from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.windows import ranges


def rows_of(codes: PackedCodes, rows: Int[np.ndarray, " n"]) -> PackedCodes:
    """Returns the codes of these rows."""
    entries = ranges(codes.edges[rows], codes.edges[rows + 1])
    ids = codes.token_ids[rows], codes.document_ids[rows], codes.positions[rows]
    return PackedCodes(codes.counts[rows], codes.blocks[entries], codes.coordinates[entries], codes.kept[rows], *ids)


def pool(codes: PackedCodes, spans: list[Int[np.ndarray, " n"]]) -> PackedCodes:
    """Returns a row for each span, in which every block has the code from the token where it fires most strongly.

    A mean would shrink a code with the length of its span. A span lists rows of `codes`, and must have at least one.
    Its last row gives the pooled row its ids and its position.
    """
    rows = np.concatenate([np.empty(0, int), *spans])
    span_of_row = np.repeat(np.arange(len(spans)), [len(span) for span in spans])
    entries = ranges(codes.edges[rows], codes.edges[rows + 1])
    span_of_entry = np.repeat(span_of_row, codes.counts[rows])

    norms = np.linalg.norm(codes.coordinates[entries], axis=1)
    pairs = span_of_entry * (int(codes.blocks.max(initial=0)) + 1) + codes.blocks[entries]  # of a span and a block
    strongest_first = np.argsort(-norms, kind="stable")
    _, firsts = np.unique(pairs[strongest_first], return_index=True)
    chosen = strongest_first[firsts]  # in the order of the spans

    return dataclasses.replace(
        rows_of(codes, np.array([span[-1] for span in spans], int)),
        counts=np.bincount(span_of_entry[chosen], minlength=len(spans)),
        blocks=codes.blocks[entries[chosen]],
        coordinates=codes.coordinates[entries[chosen]],
    )
