"""Measures latching: a weak concept rides on a block that a stronger feature selects, as a small tilt of its code.

For example, a block fires on all claims about dates, and its code tilts a little when the claim is false.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_FEWEST_OF_A_CLASS = 10
_STANDARD_ERRORS_OF_A_TILT = 2  # noise alone gives a smaller tilt 39 times in 40

LabelledCodes = tuple[Float[np.ndarray, "n b"], Bool[np.ndarray, " n"]]  # one block's codes, and which are positive


class Tilt(NamedTuple):
    """How a block's code for the positive class differs from its code for the negative class.

    Attributes:
        claim: The direction of the negative class's mean code, which is the block's own feature.
        direction: The direction in which the positive class tilts, at right angles to `claim`.
        fitted_size: How far the positive class lies along `direction` on the training split, in the codes' units.
        epsilon: The tangent of the tilt's angle, on the test split.
        q: The share of the block's test tokens that are positive.
        standard_error: That of `epsilon`, if the test tokens are independent.
    """

    claim: Float[np.ndarray, " b"]
    direction: Float[np.ndarray, " b"]
    fitted_size: float
    epsilon: float
    q: float
    standard_error: float

    @property
    def degrees(self) -> float:
        """The tilt's angle."""
        return float(np.degrees(np.arctan(self.epsilon)))

    @property
    def advantage(self) -> float | None:
        """The predicted gain in signal to noise over an SAE's latent that absorbs the tilt.

        It is None if the tilt cannot be told from zero, since it would then be largest for noise.
        """
        is_tilted = self.epsilon > _STANDARD_ERRORS_OF_A_TILT * self.standard_error
        return 1 / (self.q * self.epsilon) if is_tilted else None


def measure_tilt(fitting: LabelledCodes, measuring: LabelledCodes) -> Tilt | None:
    """Finds a block's tilt on one split, and measures its size on the other. Noise alone then gives about zero.

    Args:
        fitting: The block's codes on the training tokens where it is active, and which of those are positive.
        measuring: The same for the test tokens.

    Returns:
        The tilt, or None if a split has under 10 tokens of a class, or the classes' means point the same way.

    >>> is_positive = np.arange(40) < 10
    >>> codes = np.where(is_positive[:, None], [2.0, 0.2], [2.0, 0.0])
    >>> tilt = measure_tilt((codes, is_positive), (codes, is_positive))
    >>> round(tilt.epsilon, 3), tilt.q
    (0.1, 0.25)
    """
    for _, is_positive in (fitting, measuring):
        if min(is_positive.sum(), (~is_positive).sum()) < _FEWEST_OF_A_CLASS:
            return None
    negative, positive = _class_means(*fitting)
    claim = negative / np.linalg.norm(negative)
    sideways = positive - (positive @ claim) * claim
    size = float(np.linalg.norm(sideways))
    if size <= 1e-6 * np.linalg.norm(positive):  # as for an SAE's latent, which has only one direction
        return None
    direction = sideways / size

    test_negative, test_positive = _class_means(*measuring)
    length = abs(test_positive @ claim)
    epsilon = (test_positive - test_negative) @ direction / length
    test_codes, test_is_positive = measuring
    classes = (test_codes[rows] @ direction for rows in (test_is_positive, ~test_is_positive))
    standard_error = np.sqrt(sum(along.var(ddof=1) / len(along) for along in classes)) / length
    return Tilt(claim, direction, size, float(epsilon), float(test_is_positive.mean()), float(standard_error))


def _class_means(
    codes: Float[np.ndarray, "n b"], is_positive: Bool[np.ndarray, " n"]
) -> tuple[Float[np.ndarray, " b"], Float[np.ndarray, " b"]]:
    return codes[~is_positive].mean(0), codes[is_positive].mean(0)
