"""Scores the dictionary in training on held-out tokens, on the mesh."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.measures.quality import Fvu
from bsf_jax.data.batch import Batch
from bsf_jax.model import geometry
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import TokenScores, Trainer


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The metrics on some tokens, and the blocks that they used."""

    metrics: dict[str, float]
    mask: Bool[np.ndarray, " tokens"]
    blocks: Int[np.ndarray, "N k"]  # of the tokens that pass the mask; -1 in an empty slot
    norms: Float[np.ndarray, "N k"]


def evaluate_state(
    trainer: Trainer, state: TrainState, x: Float[np.ndarray, "N d"], target: Float[np.ndarray, "N d"] | None = None
) -> Evaluation:
    """Returns the FVU and the use of blocks, for raw activations. The target is by default the input."""
    size = trainer.config.train.batch_size

    def score(start: int) -> TokenScores:
        def on_mesh(rows: np.ndarray) -> jax.Array:
            rows = rows[start : start + size]
            padded = np.pad(rows, ((0, size - len(rows)), (0, 0)))  # rows of zeros are masked
            return jax.make_array_from_process_local_data(trainer.batch_sharding, padded, padded.shape)

        return trainer.score(state, Batch(on_mesh(x), None if target is None else on_mesh(target)))

    parts = jax.device_get([score(start) for start in range(0, len(x), size)])
    scores = TokenScores(*map(np.concatenate, zip(*parts, strict=True)))
    fvu = Fvu(
        tokens=int(scores.mask.sum()),
        target_sum=scores.target_sum.sum(0, dtype=np.float64),
        target_squares=scores.squared_targets.sum(dtype=np.float64),
        error_squares=scores.squared_errors.sum(dtype=np.float64),
    )
    active = scores.blocks[scores.blocks >= 0]
    blocks_in_use = int((geometry.sizes(state.params["frames"]) > 0).sum())
    metrics = {
        "eval_fvu": fvu.value(),
        "eval_unused": 1 - len(np.unique(active)) / blocks_in_use,
        "eval_active_blocks": len(active) / fvu.tokens,
        "eval_masked": 1 - fvu.tokens / len(x),
        "eval_tokens": len(x),
    }
    return Evaluation(metrics, scores.mask[: len(x)], scores.blocks[scores.mask], scores.norms[scores.mask])
