"""What one step of training is given."""

from typing import NamedTuple

from jaxtyping import Array, Float


class Batch(NamedTuple):
    """The raw activations that a dictionary reads, and those that it should predict, for the same tokens.

    Without a target, it should reconstruct its input. A compiled step is then given that array only once.
    """

    input: Float[Array, "B d"]
    target: Float[Array, "B d"] | None = None
