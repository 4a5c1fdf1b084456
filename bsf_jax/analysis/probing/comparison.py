"""Every probe, on both tasks. Units and penalties are chosen on the training split only."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from bsf_jax.analysis.probing import fitting
from bsf_jax.analysis.probing.anatomy import dissect
from bsf_jax.analysis.probing.auroc import Bootstrap, auroc
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.lasso import first_to_switch_on
from bsf_jax.analysis.probing.sides import TASKS, LabelledTokens, Side, split
from bsf_jax.errors import BsfError
from bsf_jax.formats.label_words import FILLER, NEGATIVE

_CURVE = (1, 2, 4, 8, 16)

Scored = tuple[str, int | None, Float[np.ndarray, " n"]]  # a probe's name, its budget, and its scores on the test side


def compare_probes(
    data: LabelledTokens, units: int = 4, seed: int = 0, subsets: Mapping[str, Bool[np.ndarray, " N"]] | None = None
) -> dict[str, Any]:
    """`auroc` is that of the first task. Each of `subsets` also gets the AUROC of its own test tokens."""
    present, tasks, skipped = np.unique(data.labels), {}, []
    for task in TASKS:
        if task == "claims_only" and not (FILLER in present and NEGATIVE in present):
            reason = "it is the same task, with no filler" if NEGATIVE in present else "no span has another label"
            skipped.append(f"The task {task} is left out: {reason}.")
            continue
        try:
            tasks[task] = _compare(data, *split(data, task, seed), task, units, seed, subsets or {})
        except BsfError as error:
            if not tasks:
                raise
            skipped.append(str(error))
    return {"auroc": tasks["all_tokens"]["auroc"], "units": units, "tasks": tasks, "skipped": skipped}


def _compare(
    data: LabelledTokens, train: Side, test: Side, task: str, units: int, seed: int, subsets: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    budgets = sorted({*_CURVE, units})
    chosen, violation = first_to_switch_on(train.blocks, train.y, budgets)
    if not len(chosen[units]):
        raise BsfError(f"No block is active often enough on the {len(train.y):,} training tokens of {task}.")
    probes = {budget: fitting.fit(train.blocks, train.y, blocks) for budget, blocks in chosen.items()}
    result: dict[str, Any] = {"auroc": {}, "intervals": {}, "curves": {}, "subsets": {name: {} for name in subsets}}
    bootstrap = Bootstrap(test.y, data.groups[test.rows], seed)
    scored = _all_scores(data, train, test, probes)
    for name, budget, scores in tqdm(scored, desc=f"Probing {task}", unit="probe", delay=5, leave=False):
        value, interval = auroc(scores, test.y), bootstrap.interval(scores)
        if budget:
            result["curves"].setdefault(name, []).append({"units": budget, "auroc": value, "interval": interval})
        if budget in (units, None):
            result["auroc"][name], result["intervals"][name] = value, interval
            for subset, is_member in subsets.items():
                if 0 < (y := test.y[inside := is_member[test.rows]]).sum() < len(y):
                    result["subsets"][subset][name] = auroc(scores[inside], y)
    rng = np.random.default_rng(seed)
    taught, judged = rng.permutation(train.y), rng.permutation(test.y)
    scores = fitting.fit(train.blocks, taught, first_to_switch_on(train.blocks, taught, [units])[0][units]).scores(
        test.blocks
    )
    result["auroc"]["shuffled_labels"] = auroc(scores, judged)
    result["intervals"]["shuffled_labels"] = Bootstrap(judged, data.groups[test.rows], seed).interval(scores)
    return result | {
        "tokens": {"training": len(train.y), "test": len(test.y), "positive_share": float(test.y.mean())},
        "optimality_violation": violation,
        "probe": {name: np.asarray(value).tolist() for name, value in probes[units]._asdict().items()},
        "latching": dissect(data.dictionary, probes[units], train, test),
    }


def _all_scores(
    data: LabelledTokens, train: Side, test: Side, probes: Mapping[int, fitting.Fitted]
) -> Iterator[Scored]:
    budgets, y = sorted(probes), train.y

    def each(name: str, chosen: Mapping[int, np.ndarray], taught: Units, judged: Units) -> Iterator[Scored]:
        return ((name, n, fitting.fit(taught, y, chosen[n]).scores(judged)) for n in budgets if len(chosen[n]))

    def first(ranking: np.ndarray) -> dict[int, np.ndarray]:
        return {budget: ranking[:budget] for budget in budgets}

    yield from (("group_lasso", n, probes[n].scores(test.blocks)) for n in budgets)
    for n in budgets:
        reduced = fitting.fit(train.blocks, y, probes[n].units, probes[n].weights[..., None])
        yield "group_lasso_one_number", n, reduced.scores(test.blocks)
    blocks, norms = (train.blocks, test.blocks), (train.blocks.norms(), test.blocks.norms())
    yield from each("direction_aware", first(fitting.by_class_difference(train.blocks, y)), *blocks)
    yield from each("iterative_pruning", fitting.by_pruning(train.blocks, y, budgets), *blocks)
    yield from each("activation_strength", first(fitting.by_class_difference(norms[0], y)), *blocks)
    yield from each("block_norms", first(np.argsort(-norms[0].weighted_sums(1.0 * y)[:, 0])), *norms)
    if data.sae:
        latents = [Units.of_codes(data.sae[1], len(data.sae[0].frames), side.rows) for side in (train, test)]
        yield from each("sae_latents", first_to_switch_on(latents[0], y, budgets)[0], *latents)
    if train.x is not None and test.x is not None:
        dimensions = Units(None, train.x), Units(None, test.x)
        yield from each("residual_dimensions", first_to_switch_on(dimensions[0], y, budgets)[0], *dimensions)
        validates = np.unique(data.groups[train.rows], return_inverse=True)[1] % 4 == 0
        yield "dense", None, fitting.fit_dense(train.x, y, validates).decision_function(test.x)
    taught, judged = (
        Units(None, np.c_[at, np.log1p(at)].astype("f")) for at in (data.positions[side.rows] for side in (train, test))
    )
    yield "position", None, fitting.fit(taught, y, np.arange(2)).scores(judged)
