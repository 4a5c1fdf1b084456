"""The tokens that a run is judged on, from documents that it does not train on."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.data.sources import Source, Split, TextSource, whole
from bsf_jax.errors import BsfError

_LARGEST_SHARE = 0.1
_FEWEST_TOKENS = 128  # a score on fewer would mean little


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A sample of held-out activations, with their token ids if those are known."""

    activations: Float[np.ndarray, "N d"]
    token_ids: Int[np.ndarray, " N"] | None


def hold_out(source: Source, tokens: int) -> tuple[Split, Split]:
    """Returns the training part, and whole documents to hold out: enough for `tokens`, or a tenth if that is fewer.

    They are the last documents. If those would take over a fifth of the data, the long one among them is left to
    training, and the first documents make up for it.
    """
    training = last_held_out(source, tokens)
    edges = source.chunk_edges
    total = int(edges[-1])
    wanted = min(tokens, _LARGEST_SHARE * total)
    most = 2 * _LARGEST_SHARE * total
    if total - training.tokens > most:
        cuts = np.array([0, *source.cuts, len(edges) - 1])
        stop = cuts[cuts > training.stop][0]
        tail = total - edges[stop]
        heads = cuts[(cuts < stop) & (tail + edges[cuts] <= most)]
        start = heads[min(np.searchsorted(tail + edges[heads], wanted), len(heads) - 1)]
        if tail + edges[start] >= min(wanted, _FEWEST_TOKENS):
            training = Split(source, int(start), int(stop))
    return training, rest_of(training)


def last_held_out(source: Source, tokens: int) -> Split:
    """Returns the training part that is left if just the last documents are held out, however long they are."""
    if not len(source.cuts):
        raise BsfError(
            "The data is a single document or chunk, so none can be held out. "
            "Add more, or set eval.path, or set eval.tokens=0 to train without evaluation."
        )
    total = source.chunk_edges[-1]
    large_enough = source.cuts[total - source.chunk_edges[source.cuts] >= min(tokens, _LARGEST_SHARE * total)]
    return Split(source, 0, int(large_enough[-1] if len(large_enough) else source.cuts[0]))


def rest_of(training: Split) -> Split:
    """Returns the chunks that lie before and after the training part."""
    end = whole(training.source).stop
    if not training.start:
        return Split(training.source, training.stop, end)
    return Split(training.source, 0, end, np.r_[: training.start, training.stop : end])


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


def read_held_out(split: Split, tokens: int) -> HeldOut:
    """Reads a sample of up to `tokens` tokens from a split."""
    chunks = sample_chunks(split, tokens)
    source = split.source
    token_ids = source.windows.read(chunks, "token_ids")[:tokens] if isinstance(source, TextSource) else None
    return HeldOut(source.read(chunks)[:tokens], token_ids)
