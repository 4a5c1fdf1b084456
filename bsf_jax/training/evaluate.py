"""Scores the dictionary on held-out tokens, on the mesh."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.model import grassmann
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    kept: Bool[np.ndarray, " tokens"]
    blocks: Int[np.ndarray, "N k"]  # of the tokens that were kept; -1 in a slot that is not active
    norms: Float[np.ndarray, "N k"]


def evaluate(trainer: Trainer, state: TrainState, activations: Float[np.ndarray, "tokens d"]) -> Evaluation:
    """Sums first and divides once, so the batch size does not matter. Variance is about the held-out mean."""
    size, scores = trainer.config.train.batch_size, []
    for start in range(0, len(activations), size):
        rows = activations[start : start + size]
        batch = np.pad(rows, ((0, size - len(rows)), (0, 0)))  # rows of zeros are masked
        scores.append(
            trainer.score(state, jax.make_array_from_process_local_data(trainer.batch_sharding, batch, batch.shape))
        )
    kept, errors, squares, totals, blocks, norms = (
        np.concatenate(part) for part in zip(*jax.device_get(scores), strict=True)
    )
    count = int(kept.sum())
    variance = squares.sum(dtype=np.float64) - (totals.sum(0, dtype=np.float64) ** 2).sum() / max(1, count)
    if count < 2 or variance <= 0:
        raise BsfError(f"There is no FVU to give: the {count} held-out tokens that pass the mask do not vary.")
    metrics = {
        "eval_fvu": float(errors.sum(dtype=np.float64) / variance),
        "eval_unused": 1
        - len(np.unique(blocks[blocks >= 0])) / int((grassmann.sizes(state.params["frames"]) > 0).sum()),
        "eval_active_blocks": float((blocks >= 0).sum() / count),
        "eval_masked": 1 - count / len(activations),
        "eval_tokens": len(activations),
    }
    return Evaluation(metrics, kept[: len(activations)], blocks[kept], norms[kept])
