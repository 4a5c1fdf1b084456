"""What training minimises: the sum of `TERMS`. Each term reads its settings from the config's `loss` section."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from bsf_jax.kernels.matmul import matmul
from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.selection import Selection

_POWER_ITERATIONS = 6


class Forward(NamedTuple):
    """A step's forward pass, for the terms to read. The gradient flows through `dictionary` and `errors`."""

    dictionary: ShardedDictionary
    x: Float[Array, "B d"]  # what the dictionary was given
    mask: Bool[Array, " B"]
    selection: Selection
    errors: Float[Array, "B d"]  # the target less the prediction; zeros for a masked token
    statistics: dict[str, Array]  # from `fit_statistics`
    progress: Float[Array, ""]  # the share of the run that is done after this step


def squared_error(settings: ConfigDict, forward: Forward) -> Float[Array, ""]:
    """Returns the sum of the squared errors. Early in a run, those along the largest principal axes may count less."""
    total = (forward.errors**2).sum()
    if not settings.whitening_share:
        return total
    dtype = forward.dictionary.operations.kernels.dtype
    along_axes = matmul(forward.errors, forward.statistics["whitening_axes"].T, dtype)
    return total - (forward.progress <= settings.whitening_until) * (along_axes**2).sum()


# Each returns a sum over the batch's tokens.
TERMS: list[Callable[[ConfigDict, Forward], Float[Array, ""]]] = [squared_error]


def fit_statistics(settings: ConfigDict, targets: Float[Array, "N d"]) -> dict[str, Array]:
    """Returns what the terms need to know of the first batches. Masked tokens are zeros."""
    return {"whitening_axes": _whitening_axes(settings, targets)} if settings.whitening_share else {}


def _whitening_axes(settings: ConfigDict, targets: Float[Array, "N d"]) -> Float[Array, "axes d"]:
    """Returns the largest principal axes. The square of each one's length is the weight that it loses."""
    width = targets.shape[1]
    count = min(int(settings.whitening_share * width), settings.whitening_max_axes)
    if not count:  # the data is very narrow, and a checkpoint cannot hold an empty array
        return jnp.zeros((1, width))
    variances, axes = _principal_axes(targets, count + 1)
    excess = 1 - variances[count] / jnp.maximum(variances[:count], 1e-30)
    return axes[:count] * jnp.sqrt(excess.clip(0, 1 - settings.whitening_floor))[:, None]


def _principal_axes(x: Float[Array, "N d"], count: int) -> tuple[Float[Array, " count"], Float[Array, "count d"]]:
    """Returns the largest second moments and their axes, by subspace iteration. A full eigensolver is slow."""
    moments = matmul(x.T, x) / len(x)
    basis = jax.random.normal(jax.random.key(0), (len(moments), min(2 * count, len(moments))))
    basis = jax.lax.fori_loop(0, _POWER_ITERATIONS, lambda _, basis: jnp.linalg.qr(matmul(moments, basis))[0], basis)
    variances, turn = jnp.linalg.eigh(matmul(basis.T, matmul(moments, basis)))
    return variances[::-1][:count], matmul(basis, turn[:, ::-1][:, :count]).T
