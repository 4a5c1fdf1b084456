"""A manifold as a smooth curve inside its block."""

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from bsf_jax.analysis.manifolds import Manifold
from bsf_jax.errors import BsfError


class Curve:
    """A cubic spline through the members' means, projected onto the block. A place on it is a member's number."""

    def __init__(self, manifold: Manifold):
        if (points := manifold.projected_means) is None:
            raise BsfError("A curve needs raw activations, and the store that was encoded is gone.")
        self.basis, self._places = manifold.basis, manifold.members
        self._is_ring = manifold.family.is_ring
        if self._is_ring:
            closed = np.append(self._places, self._places[0] + len(manifold.family.members))
            self._spline = scipy.interpolate.CubicSpline(closed, np.vstack([points, points[0]]), bc_type="periodic")
        else:
            self._spline = scipy.interpolate.CubicSpline(self._places, points, bc_type="natural")

    def at(self, places: ArrayLike) -> Float[np.ndarray, "... b"]:
        """A ring goes round, and a line stops at its ends."""
        return self._spline(places if self._is_ring else np.clip(np.asarray(places), *self._places[[0, -1]]))

    def move(self, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "... d"]:
        """What to add to a raw activation. It lies inside the block, so everything else is kept."""
        return (self.at(stop) - self.at(start)) @ self.basis
