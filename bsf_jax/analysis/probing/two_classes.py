"""Compares probes that tell one class from the rest."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.analysis.probing import fitting
from bsf_jax.analysis.probing.anatomy import dissect
from bsf_jax.analysis.probing.auroc import Bootstrap, auroc, interval
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.fitting import CURVE_BUDGETS, Choices, LinearProbe, Scored
from bsf_jax.analysis.probing.lasso import choose_by_lasso
from bsf_jax.analysis.probing.picture import picture_of
from bsf_jax.analysis.probing.regression import look_up
from bsf_jax.analysis.probing.splits import LabelledTokens, Split, make_splits, split_rows
from bsf_jax.errors import BsfError
from bsf_jax.readers.label_words import FILLER, NEGATIVE, POSITIVE

# Each task tells the positive tokens from the tokens with these labels.
TASKS = {"all_tokens": (FILLER, NEGATIVE), "claims_only": (NEGATIVE,)}


def compare(
    data: LabelledTokens, units: int, seed: int, subsets: Mapping[str, Bool[np.ndarray, " N"]]
) -> dict[str, Any]:
    """Returns all results for each task under `tasks`. `auroc` repeats the first task's."""
    check_two_classes(data.labels)
    tasks = {"all_tokens": _compare_on_task(data, "all_tokens", units, seed, subsets)}
    skipped = []
    if NEGATIVE not in data.labels:
        skipped.append("The task claims_only is left out: no span has another label.")
    elif FILLER not in data.labels:
        skipped.append("The task claims_only is left out: every token has a label, so it is the same as all_tokens.")
    else:
        try:
            tasks["claims_only"] = _compare_on_task(data, "claims_only", units, seed, subsets)
        except BsfError as error:
            skipped.append(str(error))
    result = {"auroc": tasks["all_tokens"]["auroc"], "tasks": tasks, "skipped": skipped}
    for task in tasks.values():
        result["picture"] = task.pop("picture")  # the last task's is kept, since it has the fewest unlabelled tokens
    return result | dict(zip(("negative", "positive"), data.classes, strict=False))


def sparse_scores(data: LabelledTokens, budgets: Sequence[int], seed: int) -> dict[str, Any]:
    """Does `comparison.sparse_probe_scores` for two classes."""
    check_two_classes(data.labels)
    task = "claims_only" if NEGATIVE in data.labels else "all_tokens"
    train, test = split_for_task(data.without_baselines(), task, seed)
    probes, _ = _fit_lasso_probes(train, budgets)
    return {
        "metric": "AUROC",
        "scores": {n: auroc(probe.scores(test.blocks), test.labels == POSITIVE) for n, probe in probes.items()},
        "units": {n: probe.units.tolist() for n, probe in probes.items()},
        "shuffled": auroc(*_score_on_shuffled_labels(train, test, max(budgets), seed)),
    }


def check_two_classes(labels: Int[np.ndarray, " N"]) -> None:
    """Raises a `BsfError` unless some tokens are positive and some are not."""
    if POSITIVE not in labels:
        raise BsfError("The labels have one class only: nothing is labelled as the class to detect.")
    if not np.isin(labels, TASKS["all_tokens"]).any():
        raise BsfError("The labels have one class only: everything is labelled as the class to detect.")


def split_for_task(data: LabelledTokens, task: str, seed: int) -> tuple[Split, Split]:
    """Returns a task's training and test splits. Raises a `BsfError` if either has one class only."""
    train_rows, test_rows = split_rows(data, np.isin(data.labels, (POSITIVE, *TASKS[task])), seed)
    for name, rows in (("training", train_rows), ("test", test_rows)):
        if not fitting.has_both_classes(data.labels[rows] == POSITIVE):
            raise BsfError(
                f"The task {task} has one class only in its {name} split. Label more groups, or try another --seed."
            )
    return make_splits(data, train_rows, test_rows)


def _compare_on_task(
    data: LabelledTokens, task: str, units: int, seed: int, subsets: Mapping[str, Bool[np.ndarray, " N"]]
) -> dict[str, Any]:
    train, test = split_for_task(data, task, seed)
    y_test = test.labels == POSITIVE
    lasso_probes, violation = _fit_lasso_probes(train, sorted({*CURVE_BUDGETS, units}))

    result: dict[str, Any] = {"auroc": {}, "intervals": {}, "curves": {}, "subsets": {name: {} for name in subsets}}
    bootstrap = Bootstrap(test.groups, seed)
    scored = _score_all_probes(train, test, lasso_probes)
    for name, budget, scores in tqdm(scored, desc=f"Probing {task}", unit="probe", delay=5, leave=False):
        point = {
            "units": budget,
            "auroc": auroc(scores, y_test),
            "interval": interval(bootstrap.aurocs(scores, y_test)),
        }
        if budget is not None:
            result["curves"].setdefault(name, []).append(point)
        if budget in (units, None):
            result["auroc"][name] = point["auroc"]
            result["intervals"][name] = point["interval"]
            for subset, mask in subsets.items():
                in_subset = mask[test.rows]
                if fitting.has_both_classes(y_test[in_subset]):
                    result["subsets"][subset][name] = auroc(scores[in_subset], y_test[in_subset])

    scores, shuffled_test = _score_on_shuffled_labels(train, test, units, seed)
    result["auroc"]["shuffled_labels"] = auroc(scores, shuffled_test)
    result["intervals"]["shuffled_labels"] = interval(bootstrap.aurocs(scores, shuffled_test))

    return result | {
        "tokens": {"training": len(train.rows), "test": len(y_test), "positive_share": float(y_test.mean())},
        "optimality_violation": violation,
        "probe": lasso_probes[units].to_json(),
        "latching": dissect(data.dictionary, lasso_probes[units], train, test),
        "picture": picture_of(data.dictionary, int(lasso_probes[units].units[0]), train, train.labels, test),
    }


def _fit_lasso_probes(train: Split, budgets: Sequence[int]) -> tuple[dict[int, LinearProbe], float]:
    """Returns a probe for each budget, on the blocks that the lasso chooses, and the lasso's worst violation."""
    y = train.labels == POSITIVE
    choices, violation = choose_by_lasso(train.blocks, y, budgets)
    if not all(map(len, choices.values())):
        raise fitting.no_usable_block(len(y))
    return {budget: fitting.fit(train.blocks, y, blocks) for budget, blocks in choices.items()}, violation


def _score_on_shuffled_labels(
    train: Split, test: Split, units: int, seed: int
) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Shuffles the labels of both splits, and fits the lasso's probe. Returns its test scores, and those labels."""
    rng = np.random.default_rng(seed)
    shuffled_train = dataclasses.replace(train, labels=rng.permutation(train.labels))
    probes, _ = _fit_lasso_probes(shuffled_train, [units])
    return probes[units].scores(test.blocks), rng.permutation(test.labels) == POSITIVE


def _score_all_probes(train: Split, test: Split, lasso_probes: Mapping[int, LinearProbe]) -> Iterator[Scored]:
    """Fits every kind of probe, at every budget for which there is a group lasso's probe."""
    y = train.labels == POSITIVE
    budgets = sorted(lasso_probes)

    def at_each_budget(name: str, choices: Choices, train_inputs: Units, test_inputs: Units) -> Iterator[Scored]:
        for budget in budgets:
            if len(choices[budget]):
                yield Scored(name, budget, fitting.fit(train_inputs, y, choices[budget]).scores(test_inputs))

    # Probes on the blocks' codes.
    for budget, probe in lasso_probes.items():
        yield Scored("group_lasso", budget, probe.scores(test.blocks))
    for budget, probe in lasso_probes.items():
        one_number_each = fitting.fit(train.blocks, y, probe.units, maps=probe.weights[..., None])
        yield Scored("group_lasso_one_number", budget, one_number_each.scores(test.blocks))
    by_code = _best(fitting.rank_by_class_difference(train.blocks, y), budgets)
    yield from at_each_budget("direction_aware", by_code, train.blocks, test.blocks)
    by_pruning = fitting.choose_by_pruning(train.blocks, y, budgets)
    yield from at_each_budget("iterative_pruning", by_pruning, train.blocks, test.blocks)

    # Probes that choose blocks by how strongly they fire, as is usual for an SAE's latents.
    train_norms = train.blocks.norms()
    by_norm = _best(fitting.rank_by_class_difference(train_norms, y), budgets)
    yield from at_each_budget("activation_strength", by_norm, train.blocks, test.blocks)
    activity_on_positives = train_norms.weighted_sums(y.astype(float))[:, 0]
    by_activity = _best(np.argsort(-activity_on_positives), budgets)
    yield from at_each_budget("block_norms", by_activity, train_norms, test.blocks.norms())

    # Probes that use no blocks.
    if train.latents and test.latents:
        latents, _ = choose_by_lasso(train.latents, y, budgets)
        yield from at_each_budget("sae_latents", latents, train.latents, test.latents)
    if train.dimensions and test.dimensions:
        dimensions, _ = choose_by_lasso(train.dimensions, y, budgets)
        yield from at_each_budget("residual_dimensions", dimensions, train.dimensions, test.dimensions)
        dense = fitting.fit_dense(train.dimensions.values, y.astype(int), train.in_validation)
        yield Scored("dense", None, dense.decision_function(test.dimensions.values))
    if train.shares_tokens_with(test):
        yield Scored("token_identity", None, look_up(train.token_ids, y[:, None].astype(float), test.token_ids)[:, 0])
    yield Scored("position", None, fitting.fit(train.positions, y, np.arange(2)).scores(test.positions))


def _best(ranking: Int[np.ndarray, " G"], budgets: Sequence[int]) -> Choices:
    return {budget: ranking[:budget] for budget in budgets}
