"""Compares probes for any kind of label. Units and penalties are chosen on the training split only."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bsf_jax.analysis.probing.features import predict
from bsf_jax.analysis.probing.many_classes import ManyClasses
from bsf_jax.analysis.probing.numbers import Number
from bsf_jax.analysis.probing.splits import LabelledTokens
from bsf_jax.analysis.probing.task import Task
from bsf_jax.analysis.probing.two_classes import Subsets, TwoClasses, compare_both_tasks
from bsf_jax.errors import BsfError

MOST_UNITS = 64
_TASKS: dict[str, Callable[[LabelledTokens, int], Task]] = {
    "two_classes": TwoClasses,
    "many_classes": ManyClasses,
    "number": Number,
}


def compare_probes(
    data: LabelledTokens, units: int = 4, seed: int = 0, subsets: Subsets | None = None
) -> dict[str, Any]:
    """Fits each kind of probe on half of the groups, and measures it on the other half.

    Args:
        data: The tokens, with their codes and labels.
        units: How many blocks, latents or dimensions a sparse probe may read. With many classes, that is per class.
        seed: Decides the split, the bootstrap and the shuffled labels.
        subsets: Named masks over the tokens. For two classes, each also gets the AUROC of its own test tokens.

    Returns:
        What `bsf probe --json` prints. Each probe's score is under `auroc` for classes, and under `r2` for a number.

    Here the number is the first coordinate of block 2:

    >>> from bsf_jax.analysis import Dictionary, Probe
    >>> from bsf_jax.formats.normalization import Normalization
    >>> frames = np.eye(6, dtype=np.float32).reshape(3, 2, 6)
    >>> unchanged = Normalization(mean=np.zeros(6), scale=1.0, max_norm=np.inf)
    >>> dictionary = Dictionary(frames, np.ones(3), unchanged, k=3, site=None, config={}, metrics={})
    >>> x = np.random.default_rng(0).standard_normal((400, 6))
    >>> years = 1950 + 10 * x[:, 4]
    >>> data = LabelledTokens.from_activations(dictionary, x, years, groups=np.arange(400) // 10, kind="number")
    >>> comparison = compare_probes(data, units=1)
    >>> comparison["block"], round(comparison["r2"]["best_block"], 2)
    (2, 1.0)
    >>> Probe(dictionary, comparison).score([[0, 0, 0, 0, 3, 0]]).round()
    array([1980.])
    """
    _check_budget(units)
    if data.kind == "two_classes":
        result = compare_both_tasks(data, units, seed, subsets or {})
    else:
        result = _TASKS[data.kind](data, seed).compare(units)
    return {"kind": data.kind, "units": units} | result


def sparse_probe_scores(data: LabelledTokens, budgets: Sequence[int], seed: int = 0) -> dict[str, Any]:
    """Fits only the main probe on blocks, at each budget, and its control. It is quick enough for many dictionaries.

    Tokens outside the labelled spans are used only if the spans have a single class.

    Returns:
        The name of the `metric`, the held-out `scores` and the chosen `units` by budget, and the score of the
        largest budget with `shuffled` labels.
    """
    _check_budget(max(budgets))
    task = _TASKS[data.kind](data, seed)
    scores = {}
    units = {}
    for budget, probes in task.fit_main(task.y_train, budgets).items():
        scores[budget] = task.score(predict(probes, task.test.blocks), task.y_test)
        units[budget] = list(dict.fromkeys(int(unit) for probe in probes for unit in probe.units))
    shuffled = task.score(*task.predict_shuffled(max(budgets)))
    return {"metric": task.metric_name, "scores": scores, "units": units, "shuffled": shuffled}


def _check_budget(units: int) -> None:
    if not isinstance(units, int | np.integer) or not 1 <= units <= MOST_UNITS:
        raise BsfError(f"A probe reads from 1 to {MOST_UNITS} units, not {units!r}.")
