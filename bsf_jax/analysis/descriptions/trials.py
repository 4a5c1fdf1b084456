"""Detection scores: how well a block's description predicts where it fires, for each decile of its activation.

A block is described from half of the documents, and tested on the other half. The control gives each block another
block's description. An *item* is what a prediction is about: a passage for a judge, or a token for an embedding model.

Tests fall into groups: one for each decile, weakest first, and a last for those where the block is silent. A block's
*counts* say how many tests were `asked`, and for each group how many answers were `usable` and how many `right`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.errors import BsfError

DECILES = 10
_SILENT = DECILES
_GROUPS = DECILES + 1
_DRAWS = 2000

Items = Int[np.ndarray, " n"]


class Trial(NamedTuple):
    """The items with which one block is described and tested."""

    block: int
    active: Items  # of the first half, weakest first
    silent: Items  # of the first half
    tests: Items  # of the second half
    groups: Int[np.ndarray, " n"]  # of each test


def draw_trials(
    find_items: Callable[[int], tuple[Items, Items]],
    in_first: Bool[np.ndarray, " items"],
    unit: str,
    num_blocks: int,
    blocks: int | Sequence[int],
    per_decile: int,
    most_silent: int,
    seed: int,
) -> list[Trial]:
    """Returns a trial for each of some blocks, in a random order.

    Args:
        find_items: Returns the items on which a block is active, weakest first, and some on which it is silent.
        in_first: Whether each item is in the first half of the documents.
        unit: What messages call the items, such as "passages".
        num_blocks: How many blocks the dictionary has.
        blocks: How many blocks to draw at random, or their ids. A drawn block with too few items is replaced.
        per_decile: How many tests to take from each decile.
        most_silent: How many tests to take where the block is silent.
        seed: Orders the blocks, and draws the tests.
    """
    is_drawn = isinstance(blocks, int)
    trials = []
    skipped = 0
    for block in np.random.default_rng(seed).permutation(num_blocks if is_drawn else np.unique(blocks)).tolist():
        active, silent = find_items(block)
        needed = (active, silent) if most_silent else (active,)
        if min(np.bincount(in_first[items], minlength=2).min() for items in needed) < DECILES:
            if not is_drawn:
                raise BsfError(
                    f"Block {block} needs {DECILES} {unit} in each half of the documents, and as many silent."
                )
            skipped += 1
            continue
        rng = np.random.default_rng([seed, block])
        tests = [rng.permutation(decile)[:per_decile] for decile in np.array_split(active[~in_first[active]], DECILES)]
        tests.append(rng.permutation(silent[~in_first[silent]])[:most_silent])
        groups = np.repeat(np.arange(_GROUPS), [len(group) for group in tests])
        trials.append(Trial(block, active[in_first[active]], silent[in_first[silent]], np.concatenate(tests), groups))
        if is_drawn and len(trials) == blocks:
            break
    if not trials:
        raise BsfError(f"No block is active in {DECILES} {unit} of each half of the documents. Encode more text.")
    left_out.report(skipped, "block", f"active or silent in under {DECILES} {unit} of half of the documents")
    return trials


def score_trials(
    trials: Sequence[Trial], descriptions: list[Any], predict: Callable[[list[tuple[Any, int]]], Iterable[bool | None]]
) -> list[dict[str, Any]]:
    """Returns a row for each block, with its `score`, its control's `shuffled`, and the `counts` behind both.

    `predict` takes pairs of a description and an item. It says of each whether the block fires, or None if it cannot.
    """
    rows: list[dict[str, Any]] = [{"block": trial.block, "counts": {}} for trial in trials]
    pairings = {"score": descriptions}
    if len(trials) > 1:  # the trials are in a random order, so the one before is a random other block
        pairings["shuffled"] = descriptions[-1:] + descriptions[:-1]
    for name, paired in pairings.items():
        answers = iter(
            predict([(each, item) for trial, each in zip(trials, paired, strict=True) for item in trial.tests])
        )
        for row, trial in zip(rows, trials, strict=True):
            says_it_fires = np.array([next(answers) for _ in trial.tests], float)  # None becomes NaN
            usable = np.bincount(trial.groups[~np.isnan(says_it_fires)], minlength=_GROUPS)
            right = np.bincount(trial.groups[says_it_fires == (trial.groups != _SILENT)], minlength=_GROUPS)
            row["counts"][name] = {"asked": len(trial.tests), "right": right.tolist(), "usable": usable.tolist()}
            row[name] = _number_or_none(_balanced_accuracy(right, usable)[-1])
    return rows


def pool_scores(rows: Sequence[Mapping[str, Any]], seed: int, unusable: Mapping[str, int]) -> dict[str, Any]:
    """Returns the score of some blocks together, and its control. Their unusable answers join `unusable`."""
    pooled: dict[str, Any] = {"scored_blocks": len(rows), "unusable": dict(unusable)}
    not_asked = {"asked": 0, "right": [0] * _GROUPS, "usable": [0] * _GROUPS}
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
        by_decile = (accuracies[..., :_SILENT] + accuracies[..., _SILENT:]) / 2
        mean = np.nansum(by_decile, -1, keepdims=True) / np.isfinite(by_decile).sum(-1, keepdims=True)
    return np.concatenate([by_decile, mean], axis=-1)


def _interval(draws: Float[np.ndarray, " draws"]) -> list[float] | None:
    finite = draws[np.isfinite(draws)]
    return np.quantile(finite, [0.025, 0.975]).tolist() if len(finite) else None


def _number_or_none(value: float) -> float | None:
    """Returns a value for JSON, which has no NaN."""
    return None if np.isnan(value) else float(value)
