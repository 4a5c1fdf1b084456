"""Synthetic claims, whose direction is tilted when they are false.

A token is x = rho * (f + epsilon * g) + noise if it is a false claim, and x = rho * f + noise otherwise. f is its
feature's direction, and g is that claim's direction of falsehood.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.errors import BsfError


class Claims(NamedTuple):
    """Some tokens, with the truth about each."""

    x: Float[np.ndarray, "N d"]
    feature: Int[np.ndarray, " N"]  # below `claims` for a claim
    is_false: Bool[np.ndarray, " N"]


@dataclasses.dataclass(frozen=True)
class Latching:
    """A token has one feature. A few are kinds of claim, each with its own f and g. The rest are filler."""

    epsilon: float = 0.2
    q: float = 0.3  # the share of claims that are false
    p: float = 0.5  # the share of tokens that are claims
    rho: float = 20.0  # a feature's length, in standard deviations of the noise
    claims: int = 4
    features: int = 32
    width: int = 64
    tokens: int = 1_000_000
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.claims < self.features and self.claims + self.features <= self.width and max(self.p, self.q) <= 1):
            raise BsfError("Latching needs claims < features, claims + features <= width, and p and q of at most 1.")

    @functools.cached_property
    def directions(self) -> Float[np.ndarray, "features+claims d"]:
        """Orthonormal rows: each feature's f, and then each claim's g."""
        noise = np.random.default_rng(self.seed).standard_normal((self.width, self.features + self.claims))
        return np.linalg.qr(noise)[0].T.astype(np.float32)

    def sample(self, count: int, rng: np.random.Generator) -> Claims:
        """Draws `count` tokens."""
        is_claim = rng.random(count) < self.p
        feature = np.where(
            is_claim, rng.integers(0, self.claims, count), rng.integers(self.claims, self.features, count)
        )
        is_false = is_claim & (rng.random(count) < self.q)
        x = self.directions[feature]
        x[is_false] += self.epsilon * self.directions[self.features + feature[is_false]]
        return Claims(self.rho * x + rng.standard_normal(x.shape, np.float32), feature, is_false)
