"""Scores that are given for each decile of a block's activation, with intervals from a bootstrap over blocks."""

from typing import Any

import numpy as np
from jaxtyping import Float

DECILES = 10
_DRAWS = 2000


def bootstrap_weights(count: int, seed: int) -> Float[np.ndarray, "draws count"]:
    """Returns how often each of `count` blocks is picked, in each draw of a bootstrap."""
    return np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), _DRAWS)


def interval(draws: Float[np.ndarray, " draws"]) -> list[float] | None:
    """Returns the range that holds 95% of the draws that are numbers, or None if none is."""
    finite = draws[np.isfinite(draws)]
    return np.quantile(finite, [0.025, 0.975]).tolist() if len(finite) else None


def number_or_none(value: Any) -> float | None:
    """Returns a value for JSON, which has no NaN."""
    return None if np.isnan(value) else float(value)
