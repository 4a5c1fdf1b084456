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

# From two numbers between 0 and 1 to a point.
_CURVED: list[Callable[[np.ndarray, np.ndarray], list[np.ndarray]]] = [
    lambda u, v: [cos(2 * pi * u), sin(2 * pi * u)],  # circle
    lambda u, v: [v**0.5 * cos(2 * pi * u), v**0.5 * sin(2 * pi * u)],  # disc
    lambda u, v: [(v - v * v) ** 0.5 * cos(2 * pi * u), (v - v * v) ** 0.5 * sin(2 * pi * u), v],  # sphere
    lambda u, v: [*((2 + cos(2 * pi * v)) * turn(2 * pi * u) for turn in (cos, sin)), sin(2 * pi * v)],  # torus
    lambda u, v: [*((1 + (v - 0.5) * cos(pi * u)) * turn(2 * pi * u) for turn in (cos, sin)), (v - 0.5) * sin(pi * u)],
    lambda u, v: [*((1 + 2 * u) * turn(1.5 * pi * (1 + 2 * u)) for turn in (cos, sin)), 4.5 * v],  # Swiss roll
    lambda u, v: [cos(4 * pi * u), sin(4 * pi * u), 2.5 * u],  # helix; before the roll comes the Moebius strip
]


class Mixture(NamedTuple):
    x: Float[np.ndarray, "N d"]
    factors: Int[np.ndarray, "N active"]
    coordinates: Float[np.ndarray, "N active size"]  # in each one's frame


@dataclasses.dataclass(frozen=True)
class _Factors(abc.ABC):
    factors: int = 128
    active: int = 4
    width: int = 128
    noise: float = 0.0  # its root mean square, against a factor's 1
    tokens: int = 300_000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.active > self.factors or self.sizes.max() > self.width:
            raise BsfError(f"These factors need active <= factors, and a width of at least {self.sizes.max()}.")

    @property
    @abc.abstractmethod
    def sizes(self) -> Int[np.ndarray, " factors"]: ...

    @abc.abstractmethod
    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        """Centred, with a root mean square of 1."""

    @functools.cached_property
    def frames(self) -> Float[np.ndarray, "factors size d"]:
        """With rows of zeros after each factor's own."""
        noise = np.random.default_rng(self.seed).standard_normal((self.factors, self.width, self.sizes.max()))
        return (np.linalg.qr(noise)[0].mT * (np.arange(self.sizes.max()) < self.sizes[:, None])[..., None]).astype("f")

    def sample(self, count: int, rng: np.random.Generator) -> Mixture:
        factors = rng.random((count, self.factors), np.float32).argpartition(self.active - 1, axis=1)[:, : self.active]
        coordinates = self._points(factors.ravel(), rng).reshape(count, self.active, -1).astype(np.float32)
        x = (coordinates.reshape(count, 1, -1) @ self.frames[factors].reshape(count, -1, self.width))[:, 0]
        if self.noise:
            x += self.noise / self.width**0.5 * rng.standard_normal(x.shape, np.float32)
        return Mixture(x, factors, coordinates)


@dataclasses.dataclass(frozen=True)
class Subspaces(_Factors):
    """Gaussians, of each size from 1 to `largest` in turn."""

    factors: int = 48
    noise: float = 0.05
    largest: int = 6

    @property
    def sizes(self) -> Int[np.ndarray, " factors"]:
        return 1 + np.arange(self.factors) % self.largest

    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        sizes, largest = self.sizes[factors, None], self.sizes.max()
        return rng.standard_normal((len(factors), largest)) * (np.arange(largest) < sizes) / np.sqrt(sizes)


@dataclasses.dataclass(frozen=True)
class Manifolds(_Factors):
    """Half are lines. The rest are circles, discs, spheres, tori, Moebius strips, Swiss rolls and helices in turn."""

    @functools.cached_property
    def _shapes(self) -> Int[np.ndarray, " factors"]:
        """Places in `_CURVED`, or -1 for a line."""
        return np.where(np.arange(self.factors) % 2, np.arange(self.factors) // 2 % len(_CURVED), -1)

    @property
    def sizes(self) -> Int[np.ndarray, " factors"]:
        return np.array([_moments(shape)[2] for shape in self._shapes])

    def _points(self, factors: Int[np.ndarray, " n"], rng: np.random.Generator) -> Float[np.ndarray, "n size"]:
        points = np.zeros((len(factors), self.frames.shape[1]))
        uniform = rng.random((len(factors), 2))
        for shape in np.unique(self._shapes[factors]):
            is_it, (centre, spread, size) = self._shapes[factors] == shape, _moments(shape)
            points[is_it, :size] = (_shape(shape, *uniform[is_it].T) - centre) / spread
        return points


def _shape(shape: int, u: np.ndarray, v: np.ndarray) -> Float[np.ndarray, "n size"]:
    return np.stack([u] if shape < 0 else _CURVED[shape](u, v), axis=1)


@functools.cache
def _moments(shape: int) -> tuple[Float[np.ndarray, " size"], float, int]:
    points = _shape(shape, *(np.mgrid[:200, :200].reshape(2, -1) + 0.5) / 200)
    return points.mean(0), float(points.var(0).sum() ** 0.5), points.shape[1]
