"""Logistic regression with a group-lasso penalty, which switches whole units on or off.

It minimises the mean logistic loss, plus the penalty times the sum of the norms of the units' whitened weights.
The path starts at the penalty that keeps every unit off, and lowers it, so that units switch on one after another.

Each point of the path is solved by Newton's method on a working set: the units that are on, and a few that nearly
are. A Newton step needs only that set's small Gram matrix, so the codes stay sparse. A point is finished
when the optimality conditions hold for all units, inside the working set and outside it.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.features import Choices, Units

_log = logging.getLogger(__name__)
TOLERANCE = 1e-2  # how far the optimality conditions may be violated, as a share of the penalty
_PENALTY_RATIO = 0.8  # from one point of the path to the next
_LAST_PENALTY = 1e-3  # as a share of the first
_MOST_NEW_UNITS = 8  # that join the working set in one round
_MOST_ROUNDS = 100
_MOST_PROXIMAL_STEPS = 1000
_NEWTON_STEPS_IN_A_ROUND = 3  # a round ends with a pass over all units, which costs more than a step


class PathPoint(NamedTuple):
    """The solution for one penalty."""

    penalty: float
    units: Int[np.ndarray, " n"]  # those that are on
    weights: Float[np.ndarray, "n b"]  # on their whitened coordinates
    intercept: float
    violation: float  # of the optimality conditions, as a share of the penalty


def lasso_path(inputs: Units, y: Bool[np.ndarray, " N"]) -> Iterator[PathPoint]:
    """Yields the solutions for smaller and smaller penalties."""
    gradient = inputs.whitened_sums((y.mean() - y) / len(y))
    first_penalty = np.linalg.norm(gradient, axis=1).max()
    point = PathPoint(
        penalty=first_penalty,
        units=np.empty(0, int),
        weights=np.empty((0, inputs.shape[2])),
        intercept=float(scipy.special.logit(y.mean())),
        violation=0,
    )
    while point.penalty > _LAST_PENALTY * first_penalty:
        point, gradient = _solve(inputs, y, _PENALTY_RATIO * point.penalty, point, gradient)
        yield point


def choose_by_lasso(inputs: Units, y: Bool[np.ndarray, " N"], budgets: Sequence[int]) -> Choices:
    """Returns the first units to switch on, for each budget.

    If a point has more units on than the budget, the strongest are taken. If the path ends with fewer, all are.
    """
    choices: Choices = {}
    strongest_first = np.empty(0, int)
    for point in lasso_path(inputs, y):
        strongest_first = point.units[np.argsort(-np.linalg.norm(point.weights, axis=1))]
        for budget in budgets:
            if budget <= len(strongest_first):
                choices.setdefault(budget, strongest_first[:budget])
        if len(choices) == len(budgets):
            break
    return {budget: choices.get(budget, strongest_first) for budget in budgets}


def _solve(
    inputs: Units, y: Bool[np.ndarray, " N"], penalty: float, point: PathPoint, gradient: Float[np.ndarray, "G b"]
) -> tuple[PathPoint, Float[np.ndarray, "G b"]]:
    """Starts from another penalty's point and the loss's gradient there. Returns the same two for this penalty."""
    for _ in range(_MOST_ROUNDS):
        new_units = _nearly_on(gradient, point.units, penalty)
        working_set = np.concatenate([point.units, new_units])
        x = inputs.columns(working_set, inputs.whitening[working_set])
        weights = np.pad(point.weights, ((0, len(new_units)), (0, 0)))
        intercept = point.intercept
        for _ in range(_NEWTON_STEPS_IN_A_ROUND):
            weights, intercept = _newton_step(x, y, weights, intercept, penalty)

        errors = (scipy.special.expit(x @ weights.ravel() + intercept) - y) / len(y)
        gradient = inputs.whitened_sums(errors)
        is_on = np.linalg.norm(weights, axis=1) > 0
        violation = _violation(gradient, errors.sum(), working_set[is_on], weights[is_on], penalty)
        point = PathPoint(penalty, working_set[is_on], weights[is_on], intercept, violation)
        if violation <= TOLERANCE:
            return point, gradient
    _log.warning(f"The lasso stopped {point.violation:.0%} short of its optimum, so it may choose other units.")
    return point, gradient


def _nearly_on(gradient: Float[np.ndarray, "G b"], on: Int[np.ndarray, " n"], penalty: float) -> Int[np.ndarray, " m"]:
    """Returns a few of the units that are off, and whose gradient is near the penalty or above it."""
    lengths = np.linalg.norm(gradient, axis=1)
    lengths[on] = 0
    count = np.count_nonzero(lengths > _PENALTY_RATIO * penalty)
    return np.argsort(-lengths)[: min(_MOST_NEW_UNITS, count)]


def _violation(
    gradient: Float[np.ndarray, "G b"],
    intercept_gradient: float,
    on: Int[np.ndarray, " n"],
    weights: Float[np.ndarray, "n b"],
    penalty: float,
) -> float:
    """Returns how far a point is from the optimum, as a share of the penalty.

    At the optimum, the gradient of a unit that is off is no longer than the penalty, the gradient of a unit that is
    on cancels the penalty's own, and the intercept has no gradient.
    """
    excess = np.linalg.norm(gradient, axis=1) - penalty
    penalty_gradient = penalty * weights / np.linalg.norm(weights, axis=1, keepdims=True)
    excess[on] = np.linalg.norm(gradient[on] + penalty_gradient, axis=1)
    return float(max(excess.max(), abs(intercept_gradient)) / penalty)


def _newton_step(
    x: Any, y: Bool[np.ndarray, " N"], weights: Float[np.ndarray, "n b"], intercept: float, penalty: float
) -> tuple[Float[np.ndarray, "n b"], float]:
    """Returns better weights and a better intercept. `x` is the working set's design matrix, dense or sparse."""
    weights_step, intercept_step = _newton_direction(x, y, weights, intercept, penalty)
    before = _objective(x, y, weights, intercept, penalty)
    for length in 0.5 ** np.arange(20):  # halve the step until it helps
        new_weights = weights + length * weights_step
        new_intercept = intercept + length * intercept_step
        if _objective(x, y, new_weights, new_intercept, penalty) <= before:
            return new_weights, new_intercept
    return weights, intercept


def _newton_direction(
    x: Any, y: Bool[np.ndarray, " N"], weights: Float[np.ndarray, "n b"], intercept: float, penalty: float
) -> tuple[Float[np.ndarray, "n b"], float]:
    """Returns the step that minimises the penalty plus a quadratic approximation of the loss."""
    chances = scipy.special.expit(x @ weights.ravel() + intercept)
    errors = (chances - y) / len(y)
    curvatures = chances * (1 - chances) / len(y)

    # The intercept has no penalty, so it drops out of the problem if the columns are centred.
    centre = curvatures @ x / curvatures.sum()
    gram = x.T @ (x * curvatures[:, None])
    if scipy.sparse.issparse(gram):
        gram = gram.toarray()
    hessian = gram - curvatures.sum() * np.outer(centre, centre) + 1e-6 * np.eye(len(gram))
    gradient = errors @ x - errors.sum() * centre

    weights_step = _minimise_quadratic(hessian, gradient, weights, penalty) - weights
    intercept_step = -errors.sum() / curvatures.sum() - centre @ weights_step.ravel()
    return weights_step, intercept_step


def _minimise_quadratic(
    hessian: Float[np.ndarray, "nb nb"],
    gradient: Float[np.ndarray, " nb"],
    start: Float[np.ndarray, "n b"],
    penalty: float,
) -> Float[np.ndarray, "n b"]:
    """Minimises the penalty plus the quadratic that has this Hessian, and this gradient at `start`.

    The method is FISTA: a gradient step, then each unit's weights shrink towards zero, with momentum between steps.
    """
    # Each unit's step is in inverse proportion to its own curvature, and as long as is stable for all together.
    curvatures = hessian.diagonal().reshape(start.shape).max(1, keepdims=True)
    scales = np.repeat(curvatures, start.shape[1]) ** -0.5
    step_sizes = 1 / (curvatures * np.linalg.eigvalsh(scales[:, None] * hessian * scales)[-1])
    shrinkage = penalty * step_sizes

    weights = start
    ahead = start  # the weights, moved on by the momentum
    steps_with_momentum = 0
    for _ in range(_MOST_PROXIMAL_STEPS):
        slopes = gradient + hessian @ (ahead - start).ravel()
        stepped = ahead - step_sizes * slopes.reshape(start.shape)
        norms = np.linalg.norm(stepped, axis=1, keepdims=True)
        shrunk = stepped * (1 - shrinkage / np.maximum(norms, shrinkage))
        descent = (shrunk - ahead) / step_sizes
        if np.abs(descent).max() < penalty * TOLERANCE / 100:
            return shrunk
        is_downhill = np.vdot(descent, shrunk - weights) > 0
        steps_with_momentum = steps_with_momentum + 1 if is_downhill else 0
        ahead = shrunk + steps_with_momentum / (steps_with_momentum + 3) * (shrunk - weights)
        weights = shrunk
    return weights


def _objective(
    x: Any, y: Bool[np.ndarray, " N"], weights: Float[np.ndarray, "n b"], intercept: float, penalty: float
) -> float:
    log_odds = x @ weights.ravel() + intercept
    losses = np.logaddexp(0, np.where(y, -log_odds, log_odds))
    return losses.mean() + penalty * np.linalg.norm(weights, axis=1).sum()
