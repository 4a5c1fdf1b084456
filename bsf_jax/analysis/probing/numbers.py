"""Compares probes that predict a number, such as a year, and finds the block that holds it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float
from tqdm import tqdm

from bsf_jax.analysis.probing.auroc import Bootstrap, interval
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.fitting import CURVE_BUDGETS, Choices, Scored, no_usable_block
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.regression import choose_greedily, explained_variance, look_up, regress, regress_densely
from bsf_jax.analysis.probing.splits import LabelledTokens, Split, make_splits, split_rows
from bsf_jax.errors import BsfError

_LISTED_BLOCKS = 5
_NEIGHBOURS = 10
_MOST_POINTS_TO_SEARCH = 20_000
_DRAWN_BINS = 10


def compare(data: LabelledTokens, units: int, seed: int) -> dict[str, Any]:
    """Returns each probe's R^2 and rank correlation on the test split, and the blocks that hold the number."""
    train, test = _splits(data, seed)
    choices = _choose(train.blocks, train.labels, sorted({*CURVE_BUDGETS, units}))
    if not len(choices[units]):
        raise no_usable_block(len(train.rows))
    best_block = int(choices[1][0])

    result: dict[str, Any] = {"r2": {}, "intervals": {}, "spearman": {}, "curves": {}}
    bootstrap = Bootstrap(test.groups, seed)
    scored = _score_all_probes(train, test, choices, units, seed)
    for name, budget, predictions in tqdm(scored, desc="Probing", unit="probe", delay=5, leave=False):
        score = r_squared(predictions, test.labels)
        bounds = interval(bootstrap.r_squareds(predictions, test.labels))
        if budget is not None:
            result["curves"].setdefault(name, []).append({"units": budget, "r2": score, "interval": bounds})
        if budget in (units, None):
            result["r2"][name] = score
            result["intervals"][name] = bounds
            result["spearman"][name] = _spearman(predictions, test.labels)

    explained = explained_variance(train.blocks, train.labels[:, None])
    best_alone = [block for block in np.argsort(-explained)[:_LISTED_BLOCKS] if explained[block] > 0]
    listed = dict.fromkeys([*best_alone, *choices[units]])
    bins = np.searchsorted(np.quantile(train.labels, np.linspace(0, 1, _DRAWN_BINS + 1)[1:-1]), train.labels)
    predictions = regress(train.blocks, train.labels, choices[1]).scores(test.blocks)
    return result | {
        "block": best_block,
        "blocks": [_describe_block(int(block), train, test) for block in listed],
        "probe": regress(train.blocks, train.labels, choices[units]).to_json(),
        "tokens": {"training": len(train.rows), "test": len(test.rows)},
        "range": [float(np.nanmin(data.labels)), float(np.nanmax(data.labels))],
        "picture": picture_of(data.dictionary, best_block, train, bins, test, predictions),
    }


def sparse_scores(data: LabelledTokens, budgets: Sequence[int], seed: int) -> dict[str, Any]:
    """Does `comparison.sparse_probe_scores` for a number."""
    train, test = _splits(data.without_baselines(), seed)
    choices = _choose(train.blocks, train.labels, budgets)
    if not len(choices[max(budgets)]):
        raise no_usable_block(len(train.rows))
    scores = {}
    for budget, blocks in choices.items():
        scores[budget] = r_squared(regress(train.blocks, train.labels, blocks).scores(test.blocks), test.labels)
    return {
        "metric": "R2",
        "scores": scores,
        "units": {budget: blocks.tolist() for budget, blocks in choices.items()},
        "shuffled": r_squared(_predict_from_shuffled(train, test, max(budgets), seed), test.labels),
    }


def r_squared(predictions: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"]) -> float:
    """Returns the share of the variance of `y` that the predictions explain. It is negative if the mean does better.

    >>> r_squared(np.array([1.0, 2.0, 4.0]), np.array([1.0, 2.0, 3.0]))
    0.5
    """
    return float(1 - np.square(predictions - y).sum() / np.square(y - y.mean()).sum())


def _splits(data: LabelledTokens, seed: int) -> tuple[Split, Split]:
    train_rows, test_rows = split_rows(data, ~np.isnan(data.labels), seed)
    for name, rows in (("training", train_rows), ("test", test_rows)):
        if len(np.unique(data.labels[rows])) < 2:
            raise BsfError(f"The labels do not vary in the {name} split. Label more groups, or try another --seed.")
    return make_splits(data, train_rows, test_rows)


def _choose(inputs: Units, y: Float[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
    return choose_greedily(inputs, y[:, None], budgets)


def _score_all_probes(train: Split, test: Split, choices: Choices, units: int, seed: int) -> Iterator[Scored]:
    y = train.labels
    budgets = sorted(choices)

    def at_each_budget(name: str, choices: Choices, train_inputs: Units, test_inputs: Units) -> Iterator[Scored]:
        for budget, chosen in choices.items():
            if len(chosen):
                yield Scored(name, budget, regress(train_inputs, y, chosen).scores(test_inputs))

    yield Scored("best_block", None, regress(train.blocks, y, choices[1]).scores(test.blocks))
    yield Scored("best_block_nonlinear", None, _predict_from_neighbours(choices[1][0], train, test))
    yield from at_each_budget("greedy_blocks", choices, train.blocks, test.blocks)
    train_norms = train.blocks.norms()
    yield from at_each_budget("greedy_norms", _choose(train_norms, y, budgets), train_norms, test.blocks.norms())
    if train.latents and test.latents:
        yield from at_each_budget("sae_latents", _choose(train.latents, y, budgets), train.latents, test.latents)
    if train.dimensions and test.dimensions:
        dimensions = _choose(train.dimensions, y, budgets)
        yield from at_each_budget("residual_dimensions", dimensions, train.dimensions, test.dimensions)
        weights = regress_densely(train.dimensions.values, y, train.in_validation)
        yield Scored("dense", None, y.mean() + (test.dimensions.values @ weights).astype(np.float64))
    if train.shares_tokens_with(test):
        yield Scored("token_identity", None, look_up(train.token_ids, y[:, None], test.token_ids)[:, 0])
    yield Scored("position", None, regress(train.positions, y, np.arange(2)).scores(test.positions))
    yield Scored("shuffled_labels", None, _predict_from_shuffled(train, test, units, seed))


def _predict_from_shuffled(train: Split, test: Split, units: int, seed: int) -> Float[np.ndarray, " n"]:
    shuffled = np.random.default_rng(seed).permutation(train.labels)
    blocks = _choose(train.blocks, shuffled, [units])[units]
    return regress(train.blocks, shuffled, blocks).scores(test.blocks)


def _predict_from_neighbours(block: int, train: Split, test: Split) -> Float[np.ndarray, " n"]:
    """Predicts the mean label of the nearest training codes in one block, which follows a curve of any shape."""
    train_tokens, train_codes = train.blocks.block(block)
    test_tokens, test_codes = test.blocks.block(block)
    where_silent = np.delete(train.labels, train_tokens)
    predictions = np.full(len(test.rows), where_silent.mean() if len(where_silent) else train.labels.mean())
    sample = slice(None, None, 1 + len(train_tokens) // _MOST_POINTS_TO_SEARCH)
    whitening = train.blocks.whitening[block]
    _, nearest = scipy.spatial.KDTree(train_codes[sample] @ whitening).query(test_codes @ whitening, _NEIGHBOURS)
    predictions[test_tokens] = train.labels[train_tokens[sample]][nearest].mean(1)
    return predictions


def _describe_block(block: int, train: Split, test: Split) -> dict[str, Any]:
    """Returns how well one block predicts the number alone, and how often it fires."""
    predictions = regress(train.blocks, train.labels, np.array([block])).scores(test.blocks)
    active, _ = test.blocks.block(block)
    return {
        "block": block,
        "r2": r_squared(predictions, test.labels),
        "active_share": len(active) / len(test.rows),
        "spearman_where_active": _spearman(predictions[active], test.labels[active]),
    }


def _spearman(predictions: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"]) -> float | None:
    """Returns the rank correlation, or None if either side is constant."""
    if len(y) < 2 or not np.ptp(predictions) or not np.ptp(y):
        return None
    return float(scipy.stats.spearmanr(predictions, y).statistic)
