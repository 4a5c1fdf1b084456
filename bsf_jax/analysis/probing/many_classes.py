"""Compares probes that tell three or more classes apart.

The main probe gives each class its own blocks, and tells it from the other classes. Two others ask whether the same
few blocks, or a single one, hold all the classes.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis.probing import fitting
from bsf_jax.analysis.probing.auroc import Bootstrap, auroc, interval
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.fitting import Choices, LinearProbe
from bsf_jax.analysis.probing.lasso import choose_by_lasso
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.regression import choose_greedily, look_up
from bsf_jax.analysis.probing.splits import LabelledTokens, Split, make_splits, split_rows
from bsf_jax.errors import BsfError

ClassScores = Float[np.ndarray, "n classes"]  # the larger a score, the likelier the class


def compare(data: LabelledTokens, units: int, seed: int) -> dict[str, Any]:
    """Returns each probe's AUROC for each class, their mean, and its accuracy, on the test split."""
    train, test, classes = _splits(data, seed)
    probes = _fit_each_class(train.blocks, train.labels, [units])[units]
    if not probes:
        raise fitting.no_usable_block(len(train.rows))
    shared = choose_greedily(train.blocks, _one_hot(train.labels), [1, units])

    by_class: list[dict[str, Any]] = [
        {"class": name, "test_tokens": int((test.labels == i).sum()), "auroc": {}, "probe": probes[i].to_json()}
        for i, name in enumerate(classes)
    ]
    result: dict[str, Any] = {"classes": classes, "auroc": {}, "intervals": {}, "accuracy": {}}
    bootstrap = Bootstrap(test.groups, seed)
    for name, scores in _score_all_probes(train, test, probes, shared, seed):
        draws = []
        for i, row in enumerate(by_class):
            row["auroc"][name] = auroc(scores[:, i], test.labels == i)
            draws.append(bootstrap.aurocs(scores[:, i], test.labels == i))
        result["auroc"][name] = float(np.mean([row["auroc"][name] for row in by_class]))
        result["intervals"][name] = interval(np.ma.masked_invalid(draws).mean(0).filled(np.nan))
        result["accuracy"][name] = float(np.mean(scores.argmax(1) == test.labels))

    best_block = int(shared[1][0])
    confusion = np.zeros((len(classes), len(classes)), int)  # a row for each true class
    np.add.at(confusion, (test.labels, class_scores(probes, test.blocks).argmax(1)), 1)
    return result | {
        "by_class": by_class,
        "confusion": confusion.tolist(),
        "block": best_block,
        "shared_blocks": shared[units].tolist(),
        "tokens": {"training": len(train.rows), "test": len(test.rows)},
        "picture": picture_of(data.dictionary, best_block, train, train.labels, test),
    }


def sparse_scores(data: LabelledTokens, budgets: Sequence[int], seed: int) -> dict[str, Any]:
    """Does `comparison.sparse_probe_scores` for many classes. Its `units` are those of all classes together."""
    train, test, _ = _splits(data.without_baselines(), seed)
    scores = {}
    units = {}
    for budget, probes in _fit_each_class(train.blocks, train.labels, budgets).items():
        if not probes:
            raise fitting.no_usable_block(len(train.rows))
        scores[budget] = fitting.mean_auroc(class_scores(probes, test.blocks), test.labels)
        units[budget] = np.unique(np.concatenate([probe.units for probe in probes])).tolist()
    shuffled = fitting.mean_auroc(_scores_from_shuffled(train, test, max(budgets), seed), test.labels)
    return {"metric": "mean AUROC", "scores": scores, "units": units, "shuffled": shuffled}


def class_scores(probes: Sequence[LinearProbe], inputs: Units) -> ClassScores:
    """Returns the log odds of each class against the others."""
    return np.column_stack([probe.scores(inputs) for probe in probes])


def _splits(data: LabelledTokens, seed: int) -> tuple[Split, Split, list[str]]:
    """Returns the two splits, and the classes that occur in both. Their labels are numbered again, from 0."""
    train_rows, test_rows = split_rows(data, data.labels >= 0, seed)
    in_both = np.intersect1d(data.labels[train_rows], data.labels[test_rows])
    if len(in_both) < 2:
        raise BsfError("Fewer than two classes occur in both the training and the test split. Label more groups.")
    names = data.classes or [str(i) for i in range(data.labels.max() + 1)]
    lacking = [name for i, name in enumerate(names) if i not in in_both]
    if lacking:
        cause = "its class is only in the training split, or only in the test split"
        count = np.count_nonzero(~np.isin(data.labels[np.concatenate([train_rows, test_rows])], in_both))
        left_out.report(int(count), "example", cause, f"of the class {lacking[0]!r}")
    labels = np.where(np.isin(data.labels, in_both), np.searchsorted(in_both, data.labels), -1)
    renumbered = dataclasses.replace(data, labels=labels)
    train, test = make_splits(renumbered, *split_rows(renumbered, renumbered.labels >= 0, seed))
    return train, test, [names[i] for i in in_both]


def _fit_each_class(
    inputs: Units, labels: Int[np.ndarray, " N"], budgets: Sequence[int]
) -> dict[int, list[LinearProbe]]:
    """Returns a probe for each class at each budget, on units that the lasso chooses. With no usable unit, none."""
    probes: dict[int, list[LinearProbe]] = {budget: [] for budget in budgets}
    for label in tqdm(range(labels.max() + 1), desc="Probing", unit="class", delay=5, leave=False):
        choices, _ = choose_by_lasso(inputs, labels == label, budgets)
        for budget, chosen in choices.items():
            if not len(chosen):
                return {budget: [] for budget in budgets}
            probes[budget].append(fitting.fit(inputs, labels == label, chosen))
    return probes


def _score_all_probes(
    train: Split, test: Split, probes: Sequence[LinearProbe], shared: Choices, seed: int
) -> Iterator[tuple[str, ClassScores]]:
    units = max(shared)

    def with_own_units(name: str, train_inputs: Units, test_inputs: Units) -> Iterator[tuple[str, ClassScores]]:
        if fitted := _fit_each_class(train_inputs, train.labels, [units])[units]:
            yield name, class_scores(fitted, test_inputs)

    yield "group_lasso", class_scores(probes, test.blocks)
    yield "shared_blocks", fitting.fit_and_score_classes(train.blocks, train.labels, shared[units], test.blocks)
    yield "best_block", fitting.fit_and_score_classes(train.blocks, train.labels, shared[1], test.blocks)
    yield from with_own_units("lasso_on_norms", train.blocks.norms(), test.blocks.norms())
    if train.latents and test.latents:
        yield from with_own_units("sae_latents", train.latents, test.latents)
    if train.dimensions and test.dimensions:
        dense = fitting.fit_dense(train.dimensions.values, train.labels, train.in_validation)
        yield "dense", fitting.log_chances(dense, test.dimensions.values)
    if train.shares_tokens_with(test):
        yield "token_identity", look_up(train.token_ids, _one_hot(train.labels), test.token_ids)
    yield "position", fitting.fit_and_score_classes(train.positions, train.labels, np.arange(2), test.positions)
    yield "shuffled_labels", _scores_from_shuffled(train, test, units, seed)


def _scores_from_shuffled(train: Split, test: Split, units: int, seed: int) -> ClassScores:
    shuffled = np.random.default_rng(seed).permutation(train.labels)
    return class_scores(_fit_each_class(train.blocks, shuffled, [units])[units], test.blocks)


def _one_hot(labels: Int[np.ndarray, " N"]) -> Float[np.ndarray, "N classes"]:
    return np.eye(labels.max() + 1)[labels]
