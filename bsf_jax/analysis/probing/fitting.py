"""Logistic regression on chosen units or on all dimensions, and two simple ways to choose units."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.auroc import auroc
from bsf_jax.analysis.probing.features import FEWEST_ACTIVE_TOKENS, Units
from bsf_jax.errors import BsfError

CURVE_BUDGETS = (1, 2, 4, 8, 16)  # numbers of units at which sparse probes are also measured
_UNITS_BEFORE_PRUNING = 64
_DENSE_PENALTIES = (1.0, 0.1, 1e-2, 1e-3, 1e-4)  # L2, on the mean loss
_UNTUNED_PENALTY = 1e-2
_CLEARLY_WORSE = 0.005  # in AUROC

Choices = dict[int, Int[np.ndarray, " n"]]  # for each budget, the units chosen


class Scored(NamedTuple):
    """One probe's scores on the test split."""

    name: str
    budget: int | None  # None for a probe that has no curve over budgets
    scores: Float[np.ndarray, " n"]


class LinearProbe(NamedTuple):
    """A weighted sum of a few units' coordinates, plus an intercept."""

    units: Int[np.ndarray, " n"]
    weights: Float[np.ndarray, "n b"]  # on the coordinates as they are, not whitened
    intercept: float

    def scores(self, inputs: Units) -> Float[np.ndarray, " N"]:
        """Returns that sum for each token. For a logistic regression, it is the log odds."""
        return inputs.columns(self.units, self.weights[..., None]).sum(1) + self.intercept

    def to_json(self) -> dict[str, Any]:
        """Returns the probe as plain lists and numbers."""
        return {"units": self.units.tolist(), "weights": self.weights.tolist(), "intercept": self.intercept}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "LinearProbe":
        """Undoes `to_json`."""
        return cls(np.array(saved["units"]), np.array(saved["weights"]), saved["intercept"])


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


def fit_and_score_classes(
    inputs: Units, labels: Int[np.ndarray, " N"], chosen: Int[np.ndarray, " n"], test_inputs: Units
) -> Float[np.ndarray, "m classes"]:
    """Fits one multinomial regression on the chosen units. Returns each class's log chance on the test inputs."""
    from sklearn.linear_model import LogisticRegression

    maps = inputs.whitening[chosen]
    model = _fit_quietly(LogisticRegression(max_iter=500), inputs.columns(chosen, maps), labels)
    return log_chances(model, test_inputs.columns(chosen, maps))


def log_chances(model: Any, x: Any) -> Float[np.ndarray, "N classes"]:
    """Returns the log chance of each class. Unlike scikit-learn's own, it does not underflow."""
    logits = model.decision_function(x).astype(np.float64)
    if logits.ndim == 1:  # two classes
        logits = np.column_stack([np.zeros(len(logits)), logits])
    return scipy.special.log_softmax(logits, axis=1)


def mean_auroc(scores: Float[np.ndarray, "N classes"], labels: Int[np.ndarray, " N"]) -> float:
    """Returns the AUROC of each class against the others, averaged over the classes that occur."""
    return float(np.mean([auroc(scores[:, label], labels == label) for label in np.unique(labels)]))


def no_usable_block(num_tokens: int) -> BsfError:
    """Returns the error for training data from which no block can be chosen."""
    return BsfError(
        f"No block fires on {FEWEST_ACTIVE_TOKENS} or more of the {num_tokens:,} training examples. Label more text."
    )


def rank_by_class_difference(inputs: Units, y: Bool[np.ndarray, " N"]) -> Int[np.ndarray, " G"]:
    """Ranks units by the distance between the two classes' means, in the unit's own standard deviations."""
    distances = np.linalg.norm(inputs.whitened_sums(y - y.mean()), axis=1)
    return np.argsort(-distances, kind="stable")


def choose_by_pruning(inputs: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
    """Fits many good units together, drops the quarter with the smallest whitened weights, and repeats."""
    kept = rank_by_class_difference(inputs, y)[: max(_UNITS_BEFORE_PRUNING, 2 * max(budgets))]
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
    if len(np.unique(y[in_validation])) > 1 and np.isin(y, y[~in_validation]).all():
        x_fitted = x[~in_validation]
        y_fitted = y[~in_validation]
        for penalty in _DENSE_PENALTIES:
            _fit_quietly(model.set_params(C=1 / (penalty * len(y_fitted))), x_fitted, y_fitted)
            validation_auroc = mean_auroc(log_chances(model, x)[in_validation], y[in_validation])
            if validation_auroc < best_auroc - _CLEARLY_WORSE:
                break
            if validation_auroc > best_auroc:
                best_auroc = validation_auroc
                best_penalty = penalty
    return _fit_quietly(model.set_params(C=1 / (best_penalty * len(y))), x, y)


def has_both_classes(y: Bool[np.ndarray, " N"]) -> bool:
    """Says whether there is a positive and a negative, as a fit and an AUROC need."""
    return bool(y.any() and not y.all())


def _fit_quietly(model: Any, x: Any, y: np.ndarray) -> Any:
    # If the classes can be separated perfectly, scikit-learn warns that it did not converge. The probe is still good.
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)
