"""What a dictionary's `encode` returns, in NumPy, JAX and PyTorch alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.libraries import lengths, library_of

if TYPE_CHECKING:
    from jaxtyping import Float, Int


class Codes(NamedTuple):
    """Each token's active blocks, and its coordinates inside them.

    Attributes:
        blocks: The ids of the active blocks, strongest first. An empty slot holds -1.
        coordinates: The signed code of each of those blocks. An empty slot holds zeros.
    """

    blocks: Int[Any, "*tokens k"]
    coordinates: Float[Any, "*tokens k b"]

    @property
    def norms(self) -> Float[Any, "*tokens k"]:
        """The length of each code, which is how strongly its block fires."""
        return lengths(self.coordinates)

    @classmethod
    def join(cls, parts: Sequence[Codes]) -> Codes:
        """Returns the codes of all the parts' tokens, with as many slots as the widest part has."""
        blocks, coordinates = parts[0]
        xp = library_of(blocks)
        shape = sum(len(part.blocks) for part in parts), max(part.blocks.shape[1] for part in parts)
        joined = cls(
            xp.full(shape, -1, dtype=blocks.dtype, device=blocks.device),
            xp.zeros((*shape, coordinates.shape[2]), dtype=coordinates.dtype, device=blocks.device),
        )
        start = 0
        for part in parts:
            count, slots = part.blocks.shape
            joined.blocks[start : start + count, :slots] = part.blocks
            joined.coordinates[start : start + count, :slots] = part.coordinates
            start += count
        return joined

    def check(self, num_blocks: int, size: int) -> None:
        """Raises `BsfError` unless a dictionary of so many blocks, of this size, can decode them."""
        blocks, coordinates = self
        if blocks.shape[-1:] in ((), (0,)) or coordinates.shape != (*blocks.shape, size):
            shapes = f"{tuple(blocks.shape)} and {tuple(coordinates.shape)}"
            raise BsfError(f"Codes must have blocks [..., k] and coordinates [..., k, {size}], not {shapes}.")
        if "int" not in str(blocks.dtype) or ((blocks < -1) | (blocks >= num_blocks)).any():
            raise BsfError(f"Block ids must be whole numbers between 0 and {num_blocks - 1}, or -1 for an empty slot.")

    def strongest_first(self) -> Codes:
        """Returns the same codes, with each token's slots in order of norm, and its empty slots last."""
        xp = library_of(self.blocks)
        order = xp.argsort(xp.where(self.blocks >= 0, -self.norms, 1), axis=1, stable=True)
        tokens = xp.arange(len(order))[:, None]
        return Codes(self.blocks[tokens, order], self.coordinates[tokens, order])

    def trimmed(self) -> Codes:
        """Returns the same codes, without the last slots that every token leaves empty. One slot always stays."""
        slots = max(1, int((self.blocks >= 0).any(0).sum()))
        return Codes(self.blocks[:, :slots], self.coordinates[:, :slots])
