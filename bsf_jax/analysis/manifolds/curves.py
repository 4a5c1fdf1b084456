"""A manifold as a smooth curve inside its block."""

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from bsf_jax.analysis.manifolds.search import Manifold
from bsf_jax.errors import BsfError


class Curve:
    """A cubic spline through the members' mean activations, projected onto the block.

    A *place* on the curve counts members from zero: 0 is January, and 1.5 lies halfway from February to March.

    Args:
        manifold: A result of `find_manifold`.

    >>> from bsf_jax.analysis import FAMILIES, find_manifold, toy_codes
    >>> curve = Curve(find_manifold(toy_codes(), FAMILIES["months"]))
    >>> curve.move(0, 6)[:3].round().astype(int).tolist()  # from January to July, across the ring
    [0, -2, 0]
    """

    def __init__(self, manifold: Manifold):
        if manifold.means is None:
            raise BsfError("A curve needs raw activations, and the store that was encoded is gone.")
        self.means = manifold.means
        self.basis = manifold.basis
        points = (self.means - self.means.mean(0)) @ self.basis.T
        self._places = manifold.members
        self._is_ring = manifold.family.is_ring
        if self._is_ring:
            closed = np.append(self._places, self._places[0] + len(manifold.family.members))
            self._spline = scipy.interpolate.CubicSpline(closed, np.vstack([points, points[0]]), bc_type="periodic")
        else:
            self._spline = scipy.interpolate.CubicSpline(self._places, points, bc_type="natural")

    def at(self, places: ArrayLike) -> Float[np.ndarray, "... b"]:
        """Returns the points at these places, in the block's coordinates. A ring repeats; a line stops at its ends."""
        if not self._is_ring:
            places = np.clip(np.asarray(places), self._places[0], self._places[-1])
        return self._spline(places)

    def move(self, start: ArrayLike, stop: ArrayLike) -> Float[np.ndarray, "... d"]:
        """Returns the vector to add to a raw activation, to move it along the curve. It lies inside the block.

        Args:
            start: The place at which the activation is.
            stop: The place to which it should go.
        """
        return (self.at(stop) - self.at(start)) @ self.basis
