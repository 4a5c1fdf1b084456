"""Which raw activations count, and how they are centred and scaled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bsf_jax.errors import BsfError

if TYPE_CHECKING:
    from jaxtyping import Float

STATISTICS_TOKENS = 16384  # the size of the sample that `fit_normalization` is given
MASKED = "the mask, which drops rows of zeros, and norms over data.max_norm_ratio times the median"


class Normalization(NamedTuple):
    """The mean, the scale and the largest norm of a dictionary's input.

    The methods take NumPy and JAX arrays alike, so statistics, training and analysis share one mask.
    """

    mean: Float[Any, " d"]
    scale: Float[Any, ""]
    max_norm: Float[Any, ""]

    def keeps(self, x: Float[Any, "N d"]) -> Any:
        """Returns the mask. It is false for norm outliers, such as attention sinks, and for padding rows of zeros."""
        norms = (x * x).sum(-1) ** 0.5
        return (norms > 0) & (norms <= self.max_norm)

    def apply(self, x: Float[Any, "N d"]) -> Float[Any, "N d"]:
        """Centres and scales raw activations."""
        return self.scale * (x - self.mean)

    def undo(self, x: Float[Any, "N d"]) -> Float[Any, "N d"]:
        """Turns centred and scaled activations back into raw ones."""
        return self.mean + x / self.scale


UNCHANGED = Normalization(mean=np.float32(0), scale=np.float32(1), max_norm=np.float32(np.inf))


def fit_normalization(sample: Float[np.ndarray, "N d"], max_norm_ratio: float) -> Normalization:
    """Finds the mean and the scale at which E|x'|^2 = d, over the rows that are kept."""
    x = sample.astype(np.float32)
    norms = np.sqrt(np.einsum("nd,nd->n", x, x, dtype=np.float64))
    median = np.median(norms[norms > 0]) if norms.any() else 1.0
    if not 1e-15 < median < 1e15:  # their squares must fit in float32
        raise BsfError(f"The activations' median norm is {median:.3g}, beyond what float32 can train on. Rescale them.")
    max_norm = np.float32(min(max_norm_ratio * median, 1e18))
    with np.errstate(over="ignore"):
        x = x[Normalization(0, 1, max_norm).keeps(x)]
    if not len(x) or (x == x[0]).all():
        raise BsfError("The activations do not vary, so there is nothing to learn.")
    mean = x.mean(0, dtype=np.float64).astype(np.float32)
    x -= mean
    variance = np.einsum("nd,nd->", x, x, dtype=np.float64) / x.size
    return Normalization(mean, np.float32(variance**-0.5), max_norm)
