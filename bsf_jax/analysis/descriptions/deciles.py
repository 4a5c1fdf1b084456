"""Detection scores: how well a block's description predicts where it fires, for each decile of its activation.

Tests fall into groups: one for each decile, weakest first, and a last for those where the block is silent. A block's
*counts* say how many tests were `asked`, and for each group how many answers were `usable` and how many `right`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import left_out
from bsf_jax.errors import BsfError

DECILES = 10
SILENT = DECILES
GROUPS = DECILES + 1
_DRAWS = 2000

Trial = TypeVar("Trial")


def draw_trials(
    make_trial: Callable[[int], Trial | None], num_blocks: int, blocks: int | Sequence[int], tests: str, seed: int
) -> list[Trial]:
    """Returns a trial for each of some blocks, in a random order.

    Args:
        make_trial: Returns a block's trial, or None if the block fires too seldom or too often.
        num_blocks: How many blocks the dictionary has.
        blocks: How many blocks to draw at random, or their ids. A drawn block with no trial is replaced.
        tests: What messages call the tests, such as "passages".
        seed: Orders the blocks.
    """
    is_drawn = isinstance(blocks, int)
    candidates = np.arange(num_blocks) if is_drawn else np.unique(blocks)
    trials = []
    skipped = 0
    for block in np.random.default_rng(seed).permutation(candidates).tolist():
        if trial := make_trial(block):
            trials.append(trial)
        elif is_drawn:
            skipped += 1
        else:
            raise BsfError(f"Block {block} needs {DECILES} {tests} in each half of the documents, and as many silent.")
        if is_drawn and len(trials) == blocks:
            break
    if not trials:
        raise BsfError(f"No block is active in {DECILES} {tests} of each half of the documents. Encode more text.")
    left_out.report(skipped, "block", f"active or silent in under {DECILES} {tests} of half of the documents")
    return trials


def block_scores(counts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns one block's `score`, its control's `shuffled`, and the counts of each, for its row of a result."""
    scores = {name: _balanced_accuracy(np.array(of["right"]), np.array(of["usable"])) for name, of in counts.items()}
    return {name: _number_or_none(score[-1]) for name, score in scores.items()} | {"counts": dict(counts)}


def pool_scores(rows: Sequence[Mapping[str, Any]], seed: int) -> dict[str, Any]:
    """Returns the score of some blocks together, its control, and how many answers of each were unusable."""
    pooled: dict[str, Any] = {"scored_blocks": len(rows), "unusable": {}}
    not_asked = {"asked": 0, "right": [0] * GROUPS, "usable": [0] * GROUPS}
    for name in ("score", "shuffled"):
        counts = [row["counts"].get(name, not_asked) for row in rows]
        right = np.array([each["right"] for each in counts])
        usable = np.array([each["usable"] for each in counts])
        pooled[name] = _accuracy_with_intervals(right, usable, seed)
        pooled["unusable"][name] = sum(each["asked"] for each in counts) - int(usable.sum())
    return pooled


def _accuracy_with_intervals(
    right: Int[np.ndarray, "n groups"], usable: Int[np.ndarray, "n groups"], seed: int
) -> dict[str, Any]:
    """The intervals hold 95% of the draws of a bootstrap over blocks."""
    weights = np.random.default_rng(seed).multinomial(len(right), np.full(len(right), 1 / len(right)), _DRAWS)
    intervals = [_interval(draws) for draws in _balanced_accuracy(weights @ right, weights @ usable).T]
    scores = [_number_or_none(score) for score in _balanced_accuracy(right.sum(0), usable.sum(0))]
    return {
        "accuracy": scores[-1],
        "interval": intervals[-1],
        "by_decile": scores[:-1],
        "decile_intervals": intervals[:-1],
    }


def _balanced_accuracy(
    right: Int[np.ndarray, "... groups"], usable: Int[np.ndarray, "... groups"]
) -> Float[np.ndarray, "... deciles+1"]:
    """Returns the balanced accuracy of each decile against the silent tests, and last the mean of those."""
    with np.errstate(invalid="ignore"):  # a group with no usable answer gets NaN
        accuracies = right / usable
        by_decile = (accuracies[..., :SILENT] + accuracies[..., SILENT:]) / 2
        mean = np.nansum(by_decile, -1, keepdims=True) / np.isfinite(by_decile).sum(-1, keepdims=True)
    return np.concatenate([by_decile, mean], axis=-1)


def _interval(draws: Float[np.ndarray, " draws"]) -> list[float] | None:
    finite = draws[np.isfinite(draws)]
    return np.quantile(finite, [0.025, 0.975]).tolist() if len(finite) else None


def _number_or_none(value: float) -> float | None:
    """Returns a value for JSON, which has no NaN."""
    return None if np.isnan(value) else float(value)
