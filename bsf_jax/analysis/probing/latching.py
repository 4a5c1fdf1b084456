"""Latching: a concept carried as a small tilt of a block's code, away from the direction of the block's own feature."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_FEWEST_OF_A_CLASS = 10

Claims = tuple[Float[np.ndarray, "n b"], Bool[np.ndarray, " n"]]  # a block's codes on claims, and which are false


class Tilt(NamedTuple):
    claim: Float[np.ndarray, " b"]  # f: the direction of the mean code of true claims
    direction: Float[np.ndarray, " b"]  # g: where false ones lean, at right angles to f
    fitted_size: float  # of that lean, in the codes' units, on the half that it was fitted on
    epsilon: float
    q: float

    @property
    def degrees(self) -> float:
        return float(np.degrees(np.arctan(self.epsilon)))

    @property
    def advantage(self) -> float | None:
        """In signal to noise, over an SAE's latent that absorbs the tilt. None if the tilt did not hold up."""
        return 1 / (self.q * self.epsilon) if self.epsilon > 0 else None


def measure_tilt(fitting: Claims, measuring: Claims) -> Tilt | None:
    """The direction comes from one half and the size from the other, so noise alone gives a size about zero."""
    if min(side.sum() for _, is_false in (fitting, measuring) for side in (is_false, ~is_false)) < _FEWEST_OF_A_CLASS:
        return None
    (true, false), (other_true, other_false) = (
        (z[~is_false].mean(0), z[is_false].mean(0)) for z, is_false in (fitting, measuring)
    )
    claim = true / np.linalg.norm(true)
    lean = false - (false @ claim) * claim
    if (size := np.linalg.norm(lean)) <= 1e-6 * np.linalg.norm(false):  # as in an SAE's latent, which cannot lean
        return None
    epsilon = (other_false - other_true) @ lean / size / abs(other_false @ claim)
    return Tilt(claim, lean / size, float(size), float(epsilon), float(measuring[1].mean()))
