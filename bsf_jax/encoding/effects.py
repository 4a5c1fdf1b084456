"""Saves the tokens that each block promotes and suppresses, so that a report can show them without the model."""

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from bsf_jax.analysis import Dictionary, EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.encoding.device import fastest_device
from bsf_jax.formats import files
from bsf_jax.formats.codes import EFFECTS, CodesFolder, Effects

_TOKENS = 8  # at each end, for each direction
_AXES = 2
_MOST_ENTRIES = 2**24  # of the codes, from which the directions are fitted
_BLOCKS_AT_ONCE = 64


def save_effects(codes: CodesFolder, dictionary: Dictionary, unembedding: Float[np.ndarray, "V d"]) -> None:
    """Writes `Effects` into a folder of codes."""
    sample = EncodedCorpus(dictionary, codes.load(lambda rows, entries: entries <= _MOST_ENTRIES), [], [])
    directions = _directions(sample)
    unembedding = unembedding[: len(codes.vocabulary())]
    count = min(_TOKENS, len(unembedding))
    device = fastest_device()
    output_matrix = device.put(unembedding.T)

    promoted = np.empty((*directions.shape[:2], count), np.int32)
    suppressed = np.empty_like(promoted)
    for start in tqdm(range(0, len(directions), _BLOCKS_AT_ONCE), desc="Applying the logit lens", delay=5, leave=False):
        blocks = slice(start, start + _BLOCKS_AT_ONCE)
        vectors = directions[blocks] @ dictionary.subspaces[blocks]
        logits = device.matmul(vectors.reshape(-1, vectors.shape[-1]), output_matrix)
        promoted[blocks] = device.top_k(logits, count)[1].reshape(promoted[blocks].shape)
        suppressed[blocks] = device.top_k(-logits, count)[1].reshape(promoted[blocks].shape)
    files.write_tensors(codes.folder / EFFECTS, Effects(directions, promoted, suppressed)._asdict())


def _directions(encoded: EncodedCorpus) -> Float[np.ndarray, "G directions b"]:
    """Returns each block's mean direction and then its first axes, with zeros for those that it lacks."""
    size = encoded.dictionary.frames.shape[1]
    directions = np.zeros((encoded.num_blocks, 1 + min(_AXES, size - 1), size), np.float32)
    for block in np.flatnonzero(encoded.uses).tolist():
        fitted = BlockAxes.of(encoded.firing(block))
        axis_count = min(_AXES, max(encoded.dictionary.sizes[block] - 1, 0))
        directions[block, 0] = fitted.centre
        directions[block, 1 : 1 + axis_count] = fitted.axes[:axis_count]
    return directions
