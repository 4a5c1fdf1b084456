"""Logistic regression on chosen units or on all dimensions, and two simple ways to choose units."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.features import Choices, LinearProbe, Units
from bsf_jax.analysis.probing.scores import auroc

_UNITS_BEFORE_PRUNING = 64
_DENSE_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # L2, on the mean loss
_UNTUNED_PENALTY = 1e-2
_CLEARLY_WORSE = 0.005  # in AUROC


def fit(
    inputs: Units,
    y: Bool[np.ndarray, " N"],
    chosen: Int[np.ndarray, " n"],
    maps: Float[np.ndarray, "n b c"] | None = None,
) -> LinearProbe:
    """Fits a logistic regression on the chosen units, with a light L2 penalty.

    It reads each unit's coordinates times its map. The default map whitens them, and keeps every direction.
    """
    from sklearn.linear_model import LogisticRegression

    if maps is None:
        maps = inputs.whitening[chosen]
    model = _fit_quietly(LogisticRegression(solver="newton-cholesky"), inputs.columns(chosen, maps), y)
    weights = np.einsum("nbc,nc->nb", maps, model.coef_.reshape(len(chosen), -1))
    return LinearProbe(chosen, weights, float(model.intercept_[0]))


def fit_multinomial(x: Any, labels: Int[np.ndarray, " N"]) -> Any:
    """Returns scikit-learn's logistic regression for all classes together, with a light L2 penalty."""
    from sklearn.linear_model import LogisticRegression

    return _fit_quietly(LogisticRegression(max_iter=500), x, labels)


def log_chances(model: Any, x: Any) -> Float[np.ndarray, "N classes"]:
    """Returns the log chance of each class. Unlike scikit-learn's own, it does not underflow."""
    logits = model.decision_function(x).astype(np.float64)
    if logits.ndim == 1:  # two classes
        logits = np.column_stack([np.zeros(len(logits)), logits])
    return scipy.special.log_softmax(logits, axis=1)


def choose_by_class_difference(inputs: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
    """Takes the units in which the two classes' means are furthest apart, in the unit's own standard deviations."""
    distances = np.linalg.norm(inputs.whitened_sums(y - y.mean()), axis=1)
    furthest_first = np.argsort(-distances, kind="stable")
    return {budget: furthest_first[:budget] for budget in budgets}


def choose_by_pruning(inputs: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
    """Fits many good units together, drops the quarter with the smallest whitened weights, and repeats."""
    (kept,) = choose_by_class_difference(inputs, y, [max(_UNITS_BEFORE_PRUNING, 2 * max(budgets))]).values()
    choices = {}
    for budget in sorted(budgets, reverse=True):
        while len(kept) > budget:
            weights = fit(inputs, y, kept).weights
            whitened_weights = np.einsum("ncb,nb->nc", np.linalg.pinv(inputs.whitening[kept]), weights)
            strongest_first = np.argsort(-np.linalg.norm(whitened_weights, axis=1))
            kept = kept[strongest_first[: max(budget, 3 * len(kept) // 4)]]
        choices[budget] = kept
    return choices


def fit_dense(x: Float[np.ndarray, "N d"], y: Int[np.ndarray, " N"], in_validation: Bool[np.ndarray, " N"]) -> Any:
    """Returns scikit-learn's logistic regression on all columns of `x`, which must be standardised.

    The penalty is lowered step by step, until the AUROC on the validation rows clearly falls.
    """
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(warm_start=True, tol=1e-3, max_iter=200)
    best_auroc = -np.inf
    best_penalty = _UNTUNED_PENALTY
    y_validation = y[in_validation]
    if len(np.unique(y_validation)) > 1 and np.isin(y, y[~in_validation]).all():
        x_fitted = x[~in_validation]
        y_fitted = y[~in_validation]
        for penalty in _DENSE_PENALTIES:
            _fit_quietly(model.set_params(C=1 / (penalty * len(y_fitted))), x_fitted, y_fitted)
            scores = log_chances(model, x)[in_validation]
            validation_auroc = np.mean([auroc(scores[:, i], y_validation == i) for i in np.unique(y_validation)])
            if validation_auroc < best_auroc - _CLEARLY_WORSE:
                break
            if validation_auroc > best_auroc:
                best_auroc = float(validation_auroc)
                best_penalty = penalty
    return _fit_quietly(model.set_params(C=1 / (best_penalty * len(y))), x, y)


def _fit_quietly(model: Any, x: Any, y: np.ndarray) -> Any:
    # If the classes can be separated perfectly, scikit-learn warns that it did not converge. The probe is still good.
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)
