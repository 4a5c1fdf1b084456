"""The axes on which a block's codes are drawn."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis.encoded import Firing


class BlockAxes(NamedTuple):
    """The principal axes of the directions of a block's codes. Strong codes count most, as weak ones are noisy."""

    centre: Float[np.ndarray, " b"]  # the mean direction, whose length is at most 1
    axes: Float[np.ndarray, "b b"]  # orthonormal rows; the directions vary most along the first
    spreads: Float[np.ndarray, " b"]  # the directions' standard deviation along each axis

    @classmethod
    def of(cls, firing: Firing) -> Self:
        """Fits the axes to a block's codes. There must be at least one."""
        norms = np.maximum(firing.norms, 1e-30)
        weights = (norms / norms.max()) ** 4
        weights /= weights.sum()
        directions = unit_length(firing.coordinates)
        centre = weights @ directions
        deviations = directions - centre
        variances, axes = np.linalg.eigh(deviations.T @ (deviations * weights[:, None]))
        return cls(centre, axes.T[::-1], np.sqrt(np.maximum(variances[::-1], 0)))

    def offsets(self, coordinates: Float[np.ndarray, "n b"]) -> Float[np.ndarray, "n b"]:
        """Returns how far each code's direction lies from the mean direction, along each axis."""
        return (unit_length(coordinates) - self.centre) @ self.axes.T

    def plane(self, coordinates: Float[np.ndarray, "n b"]) -> Float[np.ndarray, "n 2"]:
        """Returns the offsets along the first two axes. A code's hue in the report is its angle in this plane."""
        return np.pad(self.offsets(coordinates), ((0, 0), (0, 1)))[:, :2]


def unit_length(x: Float[np.ndarray, "*n b"]) -> Float[np.ndarray, "*n b"]:
    """Scales vectors to length 1. A vector of zeros stays as it is."""
    return x / np.maximum(np.sqrt(np.einsum("...b,...b->...", x, x)), 1e-30)[..., None]
