"""The tokens that a run is judged on, from documents that it does not train on."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.data.sources import Source, Split, TextSource, whole
from bsf_jax.errors import BsfError

_LARGEST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class HeldOut:
    activations: Float[np.ndarray, "N d"]
    token_ids: Int[np.ndarray, " N"] | None


def hold_out(source: Source, tokens: int) -> tuple[Split, Split]:
    """Splits off the last documents: enough for `tokens`, or for a tenth of the source if that is fewer."""
    everything = whole(source)
    if not len(source.cuts):
        raise BsfError(
            "The data is a single document or chunk, so none can be held out. "
            "Add more, or set eval.path, or set eval.tokens=0 to train without evaluation."
        )
    wanted = min(tokens, _LARGEST_SHARE * everything.tokens)
    large_enough = source.cuts[everything.tokens - source.chunk_edges[source.cuts] >= wanted]
    cut = int(large_enough[-1] if len(large_enough) else source.cuts[0])
    return Split(source, 0, cut), Split(source, cut, everything.stop)


def check_separate(training: Source, evaluation: Source) -> None:
    """Refuses evaluation data of another kind than the training data, or that overlaps it."""
    if evaluation.width != training.width:
        raise BsfError(f"eval.path has width {evaluation.width}, and the training data has width {training.width}.")
    if evaluation.site and training.site and not evaluation.site.matches(training.site):
        raise BsfError(f"eval.path comes from {evaluation.site}, and the training data from {training.site}.")
    if shared := len(np.intersect1d(training.part_hashes, evaluation.part_hashes)):
        raise BsfError(f"eval.path shares {shared} of its documents or files with the training data.")


def sample_chunks(split: Split, tokens: int) -> Int[np.ndarray, " n"]:
    """Just enough for `tokens`, from all over the split. They are the same for every seed, so that runs compare."""
    order = np.random.default_rng(0).permutation(split.stop - split.start)
    return split.start + order[: np.searchsorted(np.cumsum(split.chunk_lengths[order]), tokens) + 1]


def read_held_out(split: Split, tokens: int) -> HeldOut:
    chunks, source = sample_chunks(split, tokens), split.source
    token_ids = source.windows.read(chunks, "token_ids")[:tokens] if isinstance(source, TextSource) else None
    return HeldOut(source.read(chunks)[:tokens], token_ids)
