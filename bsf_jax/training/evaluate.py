"""Scores the dictionary in training on held-out tokens, on the mesh."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.model import geometry
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import TokenScores, Trainer


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The metrics on some tokens, and the blocks that they used."""

    metrics: dict[str, float]
    kept: Bool[np.ndarray, " tokens"]
    blocks: Int[np.ndarray, "N k"]  # of the tokens that were kept; -1 in an empty slot
    norms: Float[np.ndarray, "N k"]


def evaluate_state(trainer: Trainer, state: TrainState, activations: Float[np.ndarray, "tokens d"]) -> Evaluation:
    """Returns the FVU and the use of blocks. Variance is taken about the mean of these activations."""
    scores = _score_all(trainer, state, activations)
    count = int(scores.kept.sum())
    total = scores.total.sum(0, dtype=np.float64)
    variance = scores.squares.sum(dtype=np.float64) - (total**2).sum() / max(1, count)
    if count < 2 or variance <= 0:
        raise BsfError(f"There is no FVU to give: the {count} held-out tokens that pass the mask do not vary.")
    active = scores.blocks[scores.blocks >= 0]
    blocks_in_use = int((geometry.sizes(state.params["frames"]) > 0).sum())
    metrics = {
        "eval_fvu": float(scores.errors.sum(dtype=np.float64) / variance),
        "eval_unused": 1 - len(np.unique(active)) / blocks_in_use,
        "eval_active_blocks": len(active) / count,
        "eval_masked": 1 - count / len(activations),
        "eval_tokens": len(activations),
    }
    kept = np.asarray(scores.kept)
    return Evaluation(
        metrics, kept[: len(activations)], np.asarray(scores.blocks)[kept], np.asarray(scores.norms)[kept]
    )


def _score_all(trainer: Trainer, state: TrainState, activations: Float[np.ndarray, "tokens d"]) -> TokenScores:
    """Returns the scores of all batches, joined in NumPy. The last batch is padded with zeros, which are masked."""
    size = trainer.config.train.batch_size
    parts = []
    for start in range(0, len(activations), size):
        rows = activations[start : start + size]
        padded = np.pad(rows, ((0, size - len(rows)), (0, 0)))
        batch = jax.make_array_from_process_local_data(trainer.batch_sharding, padded, padded.shape)
        parts.append(trainer.score(state, batch))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *jax.device_get(parts))
