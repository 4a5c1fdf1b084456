"""Compares probes that tell one class from the rest. Units and penalties are chosen on the training split only."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.analysis.probing import fitting
from bsf_jax.analysis.probing.anatomy import dissect
from bsf_jax.analysis.probing.auroc import Bootstrap, auroc, interval
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.fitting import Choices, LinearProbe
from bsf_jax.analysis.probing.lasso import choose_by_lasso
from bsf_jax.analysis.probing.splits import LabelledTokens, Split, make_splits, split_rows
from bsf_jax.errors import BsfError
from bsf_jax.formats.label_words import FILLER, NEGATIVE, POSITIVE

# Each task tells the positive tokens from the tokens with these labels.
TASKS = {"all_tokens": (FILLER, NEGATIVE), "claims_only": (NEGATIVE,)}
CURVE_BUDGETS = (1, 2, 4, 8, 16)


class _Scored(NamedTuple):
    """One probe's scores on the test split."""

    name: str
    budget: int | None  # None for a probe that chooses no units
    scores: Float[np.ndarray, " n"]


def compare_probes(
    data: LabelledTokens, units: int = 4, seed: int = 0, subsets: Mapping[str, Bool[np.ndarray, " N"]] | None = None
) -> dict[str, Any]:
    """Fits each kind of probe on half of the groups, and measures its AUROC on the other half.

    Args:
        data: The tokens, with their codes and labels.
        units: How many blocks, latents or dimensions a sparse probe may read.
        seed: Decides the split, the bootstrap and the shuffled labels.
        subsets: Named masks over the tokens. Each also gets the AUROC of its own test tokens.

    Returns:
        What `bsf probe --json` prints. `tasks` has all results for `all_tokens` and `claims_only`, `auroc` repeats
        each probe's AUROC on `all_tokens`, and `skipped` says why a task is missing.
    """
    check_two_classes(data.labels)
    tasks = {"all_tokens": _compare_on_task(data, "all_tokens", units, seed, subsets or {})}
    skipped = []
    if NEGATIVE not in data.labels:
        skipped.append("The task claims_only is left out: no span has another label.")
    elif FILLER not in data.labels:
        skipped.append("The task claims_only is left out: every token has a label, so it is the same as all_tokens.")
    else:
        try:
            tasks["claims_only"] = _compare_on_task(data, "claims_only", units, seed, subsets or {})
        except BsfError as error:
            skipped.append(str(error))
    return {"auroc": tasks["all_tokens"]["auroc"], "units": units, "tasks": tasks, "skipped": skipped}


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
    y_train = train.labels == POSITIVE
    y_test = test.labels == POSITIVE
    choices, violation = choose_by_lasso(train.blocks, y_train, sorted({*CURVE_BUDGETS, units}))
    if not len(choices[units]):
        raise BsfError(f"No block is active often enough on the {len(y_train):,} training tokens of {task}.")
    lasso_probes = {budget: fitting.fit(train.blocks, y_train, blocks) for budget, blocks in choices.items()}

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

    rng = np.random.default_rng(seed)
    shuffled_train = rng.permutation(y_train)
    shuffled_test = rng.permutation(y_test)
    shuffled_choices, _ = choose_by_lasso(train.blocks, shuffled_train, [units])
    scores = fitting.fit(train.blocks, shuffled_train, shuffled_choices[units]).scores(test.blocks)
    result["auroc"]["shuffled_labels"] = auroc(scores, shuffled_test)
    result["intervals"]["shuffled_labels"] = interval(bootstrap.aurocs(scores, shuffled_test))

    return result | {
        "tokens": {"training": len(y_train), "test": len(y_test), "positive_share": float(y_test.mean())},
        "optimality_violation": violation,
        "probe": lasso_probes[units].to_json(),
        "latching": dissect(data.dictionary, lasso_probes[units], train, test),
    }


def _score_all_probes(train: Split, test: Split, lasso_probes: Mapping[int, LinearProbe]) -> Iterator[_Scored]:
    """Fits every kind of probe, at every budget for which there is a group lasso's probe."""
    y = train.labels == POSITIVE
    budgets = sorted(lasso_probes)

    def at_each_budget(name: str, choices: Choices, train_inputs: Units, test_inputs: Units) -> Iterator[_Scored]:
        for budget in budgets:
            if len(choices[budget]):
                yield _Scored(name, budget, fitting.fit(train_inputs, y, choices[budget]).scores(test_inputs))

    # Probes on the blocks' codes.
    for budget, probe in lasso_probes.items():
        yield _Scored("group_lasso", budget, probe.scores(test.blocks))
    for budget, probe in lasso_probes.items():
        one_number_each = fitting.fit(train.blocks, y, probe.units, maps=probe.weights[..., None])
        yield _Scored("group_lasso_one_number", budget, one_number_each.scores(test.blocks))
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
        dense = fitting.fit_dense(train.dimensions.values, y, train.in_validation)
        yield _Scored("dense", None, dense.decision_function(test.dimensions.values))
    yield _Scored("position", None, fitting.fit(train.positions, y, np.arange(2)).scores(test.positions))


def _best(ranking: Int[np.ndarray, " G"], budgets: Sequence[int]) -> Choices:
    return {budget: ranking[:budget] for budget in budgets}
