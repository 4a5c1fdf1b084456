"""The points for a picture of one block's codes, coloured by their labels."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis.probing.splits import LabelledSplit

_MOST_POINTS = 1500


def picture_of(
    block: int,
    train: LabelledSplit,
    train_classes: Int[np.ndarray, " n"],
    test: LabelledSplit,
    predictions: Float[np.ndarray, " m"] | None = None,
) -> dict[str, Any]:
    """Returns a sample of the test tokens on which a block fires, with their places in a plane of the block.

    The plane is the one in which the training classes' mean codes spread most. Distances in it are true ones.
    """
    stretch = train.data.dictionary.stretches[block]
    tokens, codes = train.blocks.block(block)
    plane = _plane(codes @ stretch, train_classes[tokens])
    tokens, codes = test.blocks.block(block)
    sample = np.random.default_rng(0).permutation(len(tokens))[:_MOST_POINTS]
    picture = {
        "block": block,
        "active_share": len(tokens) / len(test.rows),
        "points": (codes[sample] @ stretch @ plane).round(4).tolist(),
        "labels": test.labels[tokens[sample]].tolist(),
    }
    if predictions is not None:
        picture["predictions"] = predictions[tokens[sample]].tolist()
    return picture


def _plane(codes: Float[np.ndarray, "n b"], classes: Int[np.ndarray, " n"]) -> Float[np.ndarray, "b 2"]:
    """Returns two orthonormal axes. The second is zeros for a block of one dimension."""
    centred = codes - codes.mean(0)
    # Two classes' means span only a line. A little of the codes' own scatter then decides the second axis.
    scatter = 1e-3 * centred.T @ centred
    for label in np.unique(classes):
        members = centred[classes == label]
        scatter += len(members) * np.outer(members.mean(0), members.mean(0))
    _, axes = np.linalg.eigh(scatter)
    return np.pad(axes[:, ::-1], ((0, 0), (0, 1)))[:, :2]
