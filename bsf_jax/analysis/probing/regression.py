"""Least squares on chosen units or on all dimensions, a greedy way to choose units, and a lookup by token."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.probing.features import Choices, LinearProbe, Units

_DENSE_PENALTIES = (10.0, 1.0, 0.1, 1e-2, 1e-3)  # L2, on the mean loss
_ASSUMED_NOISE = 1e-3  # its variance, as a share of the unit's energy
_LOOKUP_PRIOR = 0.5  # the mean of all labels counts as this many more examples of each token


def fit(inputs: Units, y: Float[np.ndarray, " N"], chosen: Int[np.ndarray, " n"]) -> LinearProbe:
    """Fits a linear regression on the chosen units, with a light L2 penalty."""
    whitened_weights, intercepts, _ = _least_squares(inputs, chosen, y[:, None])
    weights = np.einsum("nbc,nc->nb", inputs.whitening[chosen], whitened_weights.reshape(len(chosen), -1))
    return LinearProbe(chosen, weights, float(intercepts[0]))


def explained_variance(inputs: Units, targets: Float[np.ndarray, "N c"]) -> Float[np.ndarray, " G"]:
    """Returns the variance of the targets that each unit explains alone, less the penalty on its weights.

    Without the penalty, a unit could be chosen for a faint direction that its fit then does not read.
    """
    columns = (targets - targets.mean(0)).T / len(targets)
    squared_covariances = sum(np.square(inputs.whitened_sums(column)) for column in columns)
    return (squared_covariances / (1 + _penalties(inputs))).sum(1)


def choose_greedily(inputs: Units, y: Float[np.ndarray, "N ..."], budgets: Sequence[int]) -> Choices:
    """Adds one unit at a time: the one that explains most of what the others leave unexplained.

    This is orthogonal matching pursuit with whole units. It stops early if no unit explains anything more.
    """
    chosen = np.empty(0, int)
    targets = y.reshape(len(y), -1)
    errors = targets
    for _ in range(max(budgets)):
        explained = explained_variance(inputs, errors)
        explained[chosen] = 0
        if not explained.any():
            break
        chosen = np.append(chosen, explained.argmax())
        _, _, errors = _least_squares(inputs, chosen, targets)
    return {budget: chosen[:budget] for budget in budgets}


def fit_dense(
    x: Float[np.ndarray, "N d"], y: Float[np.ndarray, " N"], in_validation: Bool[np.ndarray, " N"]
) -> Float[np.ndarray, " d"]:
    """Returns the weights of a ridge regression, with the penalty that is best on the validation rows.

    The columns of `x` must be standardised. The weights predict how far `y` is from its mean.
    """
    from sklearn.linear_model import ridge_regression

    centred = (y - y.mean()).astype(np.float32)
    penalties = len(y) * np.array(_DENSE_PENALTIES)
    copies = np.tile(centred[~in_validation, None], len(penalties))  # so that all penalties share one Gram matrix
    weights = ridge_regression(x[~in_validation], copies, penalties)
    validation_errors = np.square(x @ weights.T - centred[:, None])[in_validation].sum(0)
    return ridge_regression(x, centred, penalties[validation_errors.argmin()])


def look_up(
    train_ids: Int[np.ndarray, " N"], targets: Float[np.ndarray, "N c"], test_ids: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n c"]:
    """Predicts the mean target of the training tokens with the same id. A new id gets the mean of all."""
    names, numbers = np.unique(np.concatenate([train_ids, test_ids]), return_inverse=True)
    train_numbers, test_numbers = np.split(numbers, [len(train_ids)])
    mean = targets.mean(0)
    sums = np.zeros((len(names), targets.shape[1]))
    np.add.at(sums, train_numbers, targets - mean)
    counts = np.bincount(train_numbers, minlength=len(names)) + _LOOKUP_PRIOR
    return mean + sums[test_numbers] / counts[test_numbers, None]


def _least_squares(
    inputs: Units, chosen: Int[np.ndarray, " n"], targets: Float[np.ndarray, "N c"]
) -> tuple[Float[np.ndarray, "nb c"], Float[np.ndarray, " c"], Float[np.ndarray, "N c"]]:
    """Returns the weights on the chosen units' whitened coordinates, the intercepts, and the errors that remain."""
    x = inputs.columns(chosen, inputs.whitening[chosen])
    centre = x.mean(0)
    gram = x.T @ x
    if scipy.sparse.issparse(gram):
        gram = gram.toarray()
    gram -= len(targets) * np.outer(centre, centre)  # centring `x` itself would make it dense
    gram += np.diag(len(targets) * _penalties(inputs)[chosen].ravel())
    weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), x.T @ (targets - targets.mean(0)))
    intercepts = targets.mean(0) - centre @ weights
    return weights, intercepts, targets - x @ weights - intercepts


def _penalties(inputs: Units) -> Float[np.ndarray, "G b"]:
    """Returns the L2 penalty on each whitened weight, on the mean loss. It acts like a little noise in the codes.

    In texts made from templates, a code may hardly vary along some direction. Plain least squares gives that
    direction a huge weight, and then predicts wildly on new text.
    """
    energies = np.einsum("gbb->g", inputs.second_moments)
    return 1 / inputs.shape[0] + _ASSUMED_NOISE * np.einsum(
        "g,gbc,gbc->gc", energies, inputs.whitening, inputs.whitening
    )
