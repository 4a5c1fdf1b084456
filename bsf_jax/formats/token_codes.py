"""What `Dictionary.encode` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int


class Codes(NamedTuple):
    """Each token's active blocks, and its coordinates inside them.

    Attributes:
        blocks: The ids of the active blocks, strongest first. An empty slot holds -1.
        coordinates: The signed code of each of those blocks. An empty slot holds zeros.
    """

    blocks: Int[np.ndarray, "N k"]
    coordinates: Float[np.ndarray, "N k b"]

    @property
    def norms(self) -> Float[np.ndarray, "N k"]:
        """The length of each code, which is how strongly its block fires."""
        return np.linalg.norm(self.coordinates, axis=-1)
