"""What `Dictionary.encode` returns."""

from __future__ import annotations

from collections.abc import Sequence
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

    @classmethod
    def join(cls, parts: Sequence[Codes]) -> Codes:
        """Returns the codes of all the parts' tokens, with as many slots as the widest part has."""
        slots = max(part.blocks.shape[1] for part in parts)
        blocks = []
        coordinates = []
        for part in parts:
            more = (0, slots - part.blocks.shape[1])
            blocks.append(np.pad(part.blocks, [(0, 0), more], constant_values=-1))
            coordinates.append(np.pad(part.coordinates, [(0, 0), more, (0, 0)]))
        return cls(np.concatenate(blocks), np.concatenate(coordinates))

    def strongest_first(self) -> Codes:
        """Returns the same codes, with each token's slots in order of norm, and its empty slots last."""
        order = np.argsort(np.where(self.blocks >= 0, -self.norms, 1), axis=1, kind="stable")
        tokens = np.arange(len(order))[:, None]
        return Codes(self.blocks[tokens, order], self.coordinates[tokens, order])

    def trimmed(self) -> Codes:
        """Returns the same codes, without the last slots that every token leaves empty. One slot always stays."""
        slots = (self.blocks >= 0).sum(1).max(initial=1)
        return Codes(self.blocks[:, :slots], self.coordinates[:, :slots])
