"""Group-lasso logistic regression along its path, over whitened units.

skglm solves each Newton step. It sees only a small Gram matrix, of the units that are on or about to be, so the codes
stay sparse. A point of the path is accepted only when the optimality conditions hold for every unit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.features import Units

TOLERANCE = 1e-2  # of the optimality conditions, as a share of the penalty
_SHRINKAGE, _SMALLEST_SHARE = 0.8, 1e-3
_NEWCOMERS, _MOST_STEPS = 8, 100


class PathPoint(NamedTuple):
    penalty: float
    units: Int[np.ndarray, " n"]  # those that are on
    weights: Float[np.ndarray, "n b"]  # on their whitened columns
    intercept: float
    violation: float


def lasso_path(units: Units, y: Bool[np.ndarray, " N"]) -> Iterator[PathPoint]:
    """Minimises the mean logistic loss, plus the penalty times the sum of the units' weights' norms."""
    gradient = units.whitened_sums((y.mean() - y) / len(y))
    largest = np.linalg.norm(gradient, axis=1).max()
    point = PathPoint(largest, np.empty(0, int), np.empty((0, units.size)), float(scipy.special.logit(y.mean())), 0)
    while point.penalty > _SMALLEST_SHARE * largest:
        point, gradient = _solve(units, y, point._replace(penalty=point.penalty * _SHRINKAGE), gradient)
        yield point


def first_to_switch_on(
    units: Units, y: Bool[np.ndarray, " N"], budgets: list[int]
) -> tuple[dict[int, np.ndarray], float]:
    """For each budget, the strongest units at the first point with that many on. Also the path's worst violation."""
    chosen, violation, ranked = dict[int, np.ndarray](), 0.0, np.empty(0, int)
    for point in lasso_path(units, y):
        ranked = point.units[np.argsort(-np.linalg.norm(point.weights, axis=1))]
        violation = max(violation, point.violation)
        chosen = {budget: ranked[:budget] for budget in budgets if budget <= len(ranked)} | chosen
        if len(chosen) == len(budgets):
            break
    return dict.fromkeys(budgets, ranked) | chosen, violation


def _solve(
    units: Units, y: np.ndarray, point: PathPoint, gradient: Float[np.ndarray, "G b"]
) -> tuple[PathPoint, np.ndarray]:
    penalty = point.penalty
    for _ in range(_MOST_STEPS):
        pulls = np.linalg.norm(gradient, axis=1)
        pulls[point.units] = 0
        newcomers = np.argsort(-pulls)[: min(_NEWCOMERS, np.count_nonzero(pulls > _SHRINKAGE * penalty))]
        working = np.concatenate([point.units, newcomers])
        x = units.columns(working, units.whitening[working])
        weights, intercept = np.pad(point.weights, ((0, len(newcomers)), (0, 0))), point.intercept
        for _ in range(3):  # a pass over every unit costs more than a step does
            weights, intercept = _newton_step(x, y, weights, intercept, penalty)
        errors = (scipy.special.expit(x @ weights.ravel() + intercept) - y) / len(y)
        gradient, norms = units.whitened_sums(errors), np.linalg.norm(weights, axis=1)
        on, weights = working[norms > 0], weights[norms > 0]
        excess = np.linalg.norm(gradient, axis=1) - penalty
        excess[on] = np.linalg.norm(gradient[on] + penalty * weights / norms[norms > 0, None], axis=1)
        point = PathPoint(penalty, on, weights, intercept, float(max(excess.max(), abs(errors.sum())) / penalty))
        if point.violation <= TOLERANCE:
            break
    return point, gradient


def _newton_step(
    x: Any, y: np.ndarray, weights: Float[np.ndarray, "n b"], intercept: float, penalty: float
) -> tuple[Float[np.ndarray, "n b"], float]:
    from skglm import GroupLasso

    def objective(weights: np.ndarray, intercept: float) -> float:
        margins = np.where(y, -1, 1) * (x @ weights.ravel() + intercept)
        return np.logaddexp(0, margins).mean() + penalty * np.linalg.norm(weights, axis=1).sum()

    chances = scipy.special.expit(x @ weights.ravel() + intercept)
    errors, curvatures = (chances - y) / len(y), chances * (1 - chances) / len(y)
    # The intercept is free, so it drops out if the columns are centred.
    centre, gram = curvatures @ x / curvatures.sum(), x.T @ (x * curvatures[:, None])
    gram = (gram.toarray() if scipy.sparse.issparse(gram) else gram) - curvatures.sum() * np.outer(centre, centre)
    root = np.linalg.cholesky(gram + 1e-6 * np.eye(len(gram))).T
    target = root @ weights.ravel() - np.linalg.solve(root.T, errors @ x - errors.sum() * centre)
    alpha = penalty / len(root)  # skglm's loss is a mean over the rows
    solver = GroupLasso(weights.shape[1], alpha, fit_intercept=False, tol=alpha * TOLERANCE / 10)
    move = solver.fit(np.asfortranarray(root), target).coef_.reshape(weights.shape) - weights
    shift = -errors.sum() / curvatures.sum() - centre @ move.ravel()
    before = objective(weights, intercept)
    for length in 0.5 ** np.arange(20):
        if objective(weights + length * move, intercept + length * shift) <= before:
            return weights + length * move, intercept + length * shift
    return weights, intercept
