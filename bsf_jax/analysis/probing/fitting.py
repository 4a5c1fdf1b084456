"""Logistic regression on chosen units, and the ways of choosing them other than the lasso."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.auroc import auroc
from bsf_jax.analysis.probing.features import Units

_PRUNED_FROM = 64
_CLEARLY_WORSE = 0.005  # in AUROC
_DENSE_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # on the mean loss, with standardised columns


class Fitted(NamedTuple):
    units: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, "n b"]  # on the units' own coordinates
    intercept: float

    def scores(self, of: Units) -> Float[np.ndarray, " N"]:
        return of.columns(self.units, self.weights[..., None]).sum(1) + self.intercept


def fit(
    units: Units, y: Bool[np.ndarray, " N"], chosen: Int[np.ndarray, " n"], maps: np.ndarray | None = None
) -> Fitted:
    """With only a light penalty. It reads each unit through its map, [b, c], which by default keeps every direction."""
    maps = units.whitening[chosen] if maps is None else maps
    model = _quietly_fitted(_regression(solver="newton-cholesky"), units.columns(chosen, maps), y)
    return Fitted(
        chosen, np.einsum("nbc,nc->nb", maps, model.coef_.reshape(len(chosen), -1)), float(model.intercept_[0])
    )


def by_class_difference(units: Units, y: Bool[np.ndarray, " N"]) -> Int[np.ndarray, " G"]:
    """Ranks units by how far apart the classes' means lie, in the unit's own standard deviations."""
    return np.argsort(-np.linalg.norm(units.whitened_sums(y - y.mean()), axis=1), kind="stable")


def by_pruning(units: Units, y: Bool[np.ndarray, " N"], budgets: list[int]) -> dict[int, Int[np.ndarray, " n"]]:
    """Fits many of the best units together, drops the quarter that adds least, and fits again."""
    kept, chosen = by_class_difference(units, y)[: max(_PRUNED_FROM, 2 * max(budgets))], {}
    for budget in sorted(budgets, reverse=True):
        while len(kept) > budget:
            inner = np.einsum("ncb,nb->nc", np.linalg.pinv(units.whitening[kept]), fit(units, y, kept).weights)
            kept = kept[np.argsort(-np.linalg.norm(inner, axis=1))[: max(budget, 3 * len(kept) // 4)]]
        chosen[budget] = kept
    return chosen


def fit_dense(x: Float[np.ndarray, "N d"], y: Bool[np.ndarray, " N"], validates: Bool[np.ndarray, " N"]) -> Any:
    """On standardised columns. The penalty is relaxed for as long as that helps on the rows that validate."""
    model, best = _regression(warm_start=True, tol=1e-3, max_iter=200), (-np.inf, _DENSE_PENALTIES[2])
    if 0 < y[validates].sum() < validates.sum() and 0 < y[~validates].sum() < (~validates).sum():
        inner = x[~validates], y[~validates]
        for penalty in _DENSE_PENALTIES:
            _quietly_fitted(model.set_params(C=1 / (penalty * len(inner[1]))), *inner)
            if (score := auroc(model.decision_function(x)[validates], y[validates])) < best[0] - _CLEARLY_WORSE:
                break
            best = max(best, (score, penalty))
    return _quietly_fitted(model.set_params(C=1 / (best[1] * len(y))), x, y)


def _regression(**options: Any) -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(**options)


def _quietly_fitted(model: Any, x: Any, y: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore"):  # that classes which separate never converge
        return model.fit(x, y)
