"""Sums of a few factors, each a shape in a random subspace of its own."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import cos, pi, sin

from bsf_jax.errors import BsfError

# Each shape maps two numbers between 0 and 1 to a point.
_SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], list[np.ndarray]]] = {
    "line": lambda u, v: [u],
    "circle": lambda u, v: _around(1, 2 * pi * u),
    "disc": lambda u, v: _around(v**0.5, 2 * pi * u),
    "sphere": lambda u, v: [*_around((v - v * v) ** 0.5, 2 * pi * u), v],
    "torus": lambda u, v: [*_around(2 + cos(2 * pi * v), 2 * pi * u), sin(2 * pi * v)],
    "Moebius strip": lambda u, v: [*_around(1 + (v - 0.5) * cos(pi * u), 2 * pi * u), (v - 0.5) * sin(pi * u)],
    "Swiss roll": lambda u, v: [*_around(1 + 2 * u, 1.5 * pi * (1 + 2 * u)), 4.5 * v],
    "helix": lambda u, v: [*_around(1, 4 * pi * u), 2.5 * u],
}


class Mixture(NamedTuple):
    """Some tokens, with the factors that each is the sum of."""

    x: Float[np.ndarray, "N d"]
    factors: Int[np.ndarray, "N active"]
    coordinates: Float[np.ndarray, "N active size"]  # in each factor's frame


@dataclasses.dataclass(frozen=True)
class _Factors(abc.ABC):
    """Each token is the sum of `active` of the factors, and noise."""

    factors: int = 128
    active: int = 4
    width: int = 128
    noise: float = 0.0  # its root mean square; that of a factor is 1
    tokens: int = 300_000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.active > self.factors or self.sizes.max() > self.width:
            raise BsfError(f"These factors need active <= factors, and a width of at least {self.sizes.max()}.")

    @property
    @abc.abstractmethod
    def sizes(self) -> Int[np.ndarray, " factors"]:
        """The number of dimensions of each factor."""

    @abc.abstractmethod
    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        """Draws a point of each factor. A factor's points have mean 0 and root mean square 1."""

    @functools.cached_property
    def frames(self) -> Float[np.ndarray, "factors size d"]:
        """Each factor's orthonormal rows, followed by rows of zeros."""
        noise = np.random.default_rng(self.seed).standard_normal((self.factors, self.width, self.sizes.max()))
        orthonormal = np.linalg.qr(noise)[0].mT
        is_used = np.arange(self.sizes.max()) < self.sizes[:, None]
        return (orthonormal * is_used[..., None]).astype(np.float32)

    def sample(self, count: int, rng: np.random.Generator) -> Mixture:
        """Draws `count` tokens."""
        factors = rng.random((count, self.factors), np.float32).argpartition(self.active - 1, axis=1)[:, : self.active]
        coordinates = self._points(factors.ravel(), rng).reshape(count, self.active, -1).astype(np.float32)
        x = (coordinates.reshape(count, 1, -1) @ self.frames[factors].reshape(count, -1, self.width))[:, 0]
        if self.noise:
            x += self.noise / self.width**0.5 * rng.standard_normal(x.shape, np.float32)
        return Mixture(x, factors, coordinates)


@dataclasses.dataclass(frozen=True)
class Subspaces(_Factors):
    """Each factor is a Gaussian. Their sizes run from 1 to `largest` in turn."""

    factors: int = 48
    noise: float = 0.05
    largest: int = 6

    @property
    def sizes(self) -> Int[np.ndarray, " factors"]:
        """The number of dimensions of each factor."""
        return 1 + np.arange(self.factors) % self.largest

    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        sizes = self.sizes[factors, None]
        largest = self.sizes.max()
        return rng.standard_normal((len(factors), largest)) * (np.arange(largest) < sizes) / np.sqrt(sizes)


@dataclasses.dataclass(frozen=True)
class Manifolds(_Factors):
    """Half of the factors are lines. The others take the curved shapes above in turn."""

    @functools.cached_property
    def _shapes(self) -> Int[np.ndarray, " factors"]:
        """Each factor's place in `_SHAPES`."""
        return np.where(np.arange(self.factors) % 2, 1 + np.arange(self.factors) // 2 % (len(_SHAPES) - 1), 0)

    @property
    def sizes(self) -> Int[np.ndarray, " factors"]:
        """The number of dimensions of each factor."""
        return np.array([_moments(shape)[2] for shape in self._shapes])

    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        points = np.zeros((len(factors), self.frames.shape[1]))
        uniform = rng.random((len(factors), 2))
        for shape in np.unique(self._shapes[factors]):
            has_shape = self._shapes[factors] == shape
            centre, spread, size = _moments(shape)
            points[has_shape, :size] = (_shape(shape, *uniform[has_shape].T) - centre) / spread
        return points


def _around(radius: np.ndarray | float, angle: np.ndarray) -> list[np.ndarray]:
    return [radius * cos(angle), radius * sin(angle)]


def _shape(shape: int, u: np.ndarray, v: np.ndarray) -> Float[np.ndarray, "n size"]:
    return np.stack(list(_SHAPES.values())[shape](u, v), axis=1)


@functools.cache
def _moments(shape: int) -> tuple[Float[np.ndarray, " size"], float, int]:
    """Returns a shape's centre, its root mean square about that, and its number of dimensions."""
    points = _shape(shape, *(np.mgrid[:200, :200].reshape(2, -1) + 0.5) / 200)
    return points.mean(0), float(points.var(0).sum() ** 0.5), points.shape[1]
