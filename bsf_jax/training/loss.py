"""What training minimises: the sum of `TERMS`. A term reads its settings from the config's `loss` section."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.selection import Selection


class Forward(NamedTuple):
    """A step's forward pass, for the terms to read. The gradient flows through `dictionary` and `errors`."""

    dictionary: ShardedDictionary
    x: Float[Array, "B d"]  # what the dictionary was given
    mask: Bool[Array, " B"]
    selection: Selection
    errors: Float[Array, "B d"]  # the target less the prediction; zeros for a masked token


def squared_error(settings: ConfigDict, forward: Forward) -> Float[Array, ""]:
    """Returns the sum of the squared errors."""
    return (forward.errors**2).sum()


# Each returns a sum over the batch's tokens.
TERMS: list[Callable[[ConfigDict, Forward], Float[Array, ""]]] = [squared_error]
