"""The tokens that a run is judged on, from documents that it does not train on."""

import numpy as np
from jaxtyping import Int

from bsf_jax.data.sources import BY_HASH, Rows, Source, Split, whole
from bsf_jax.errors import BsfError
from bsf_jax.formats.windows import edges_of

_LARGEST_SHARE = 0.1
_FEWEST_TOKENS = 128  # a score on fewer would mean little


def hold_out(source: Source, tokens: int, by_hash: bool = True) -> tuple[Split, Split]:
    """Returns the training part, and whole documents to hold out: enough for `tokens`, or a tenth if that is fewer.

    They are the last documents in the order of their hashes, which is the order of a store or a stream. Users' arrays
    are put in that order here, unless `by_hash` is off. If the last documents would take over a fifth of the data, the
    long one among them is left to training, and the first documents make up for it.
    """
    by_hash = by_hash and source.arrays is not None
    edges, cuts = source.chunk_edges, source.cuts()
    if by_hash:
        hashes = source.chunk_hashes()
        order = np.argsort(hashes, kind="stable")
        edges = edges_of(np.diff(edges)[order])
        cuts = 1 + np.flatnonzero(np.diff(hashes[order]))
    start = 0
    stop = last_cut(edges, cuts, tokens)
    total = int(edges[-1])
    wanted = min(tokens, _LARGEST_SHARE * total)
    most = 2 * _LARGEST_SHARE * total
    if total - edges[stop] > most:
        cuts = np.array([0, *cuts, len(edges) - 1])
        next_cut = cuts[cuts > stop][0]
        tail = total - edges[next_cut]
        heads = cuts[(cuts < next_cut) & (tail + edges[cuts] <= most)]
        head = heads[min(np.searchsorted(tail + edges[heads], wanted), len(heads) - 1)]
        if tail + edges[head] >= min(wanted, _FEWEST_TOKENS):
            start = int(head)
            stop = int(next_cut)
    training = Split.from_record(source, (start, stop, BY_HASH) if by_hash else (start, stop))
    return training, rest_of(training)


def rest_of(training: Split) -> Split:
    """Returns the chunks that are not in the training part."""
    return Split(training.source, np.delete(whole(training.source).chunks, training.chunks))


def last_cut(edges: Int[np.ndarray, " chunks+1"], cuts: Int[np.ndarray, " cuts"], tokens: int) -> int:
    """Returns the last cut that has enough tokens after it."""
    if not len(cuts):
        raise BsfError(
            "The data is a single document or chunk, so none can be held out. "
            "Add more, or set eval.path, or set eval.tokens=0 to train without evaluation."
        )
    total = edges[-1]
    large_enough = cuts[total - edges[cuts] >= min(tokens, _LARGEST_SHARE * total)]
    return int(large_enough[-1] if len(large_enough) else cuts[0])


def check_separate(training: Source, evaluation: Source) -> None:
    """Refuses evaluation data of another kind than the training data, or that overlaps it."""
    if evaluation.width != training.width:
        raise BsfError(f"eval.path has width {evaluation.width}, and the training data has width {training.width}.")
    if evaluation.site and training.site and not evaluation.site.matches(training.site):
        raise BsfError(
            f"eval.path comes from {evaluation.site.describe()}, and the training data from {training.site.describe()}."
        )
    if shared := len(np.intersect1d(training.part_hashes, evaluation.part_hashes)):
        raise BsfError(f"eval.path shares {shared} of its documents or files with the training data.")


def sample_chunks(split: Split, tokens: int) -> Int[np.ndarray, " n"]:
    """Returns enough chunks for `tokens`, from all over the split. Every seed gets the same, so that runs compare."""
    lengths = split.chunk_lengths
    order = np.random.default_rng(0).permutation(len(lengths))
    return split.chunks[order[: np.searchsorted(np.cumsum(lengths[order]), tokens) + 1]]


def read_held_out(split: Split, tokens: int) -> Rows:
    """Reads a sample of up to `tokens` tokens from a split."""
    return split.source.read(sample_chunks(split, tokens))[:tokens]
