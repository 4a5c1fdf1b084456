"""What a pass of the model is given: its tokens, the places that it reads, and the edits that it makes.

Shapes: n rows, T positions, d the model's width. The activations at a place have shape [n, T, d].
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.place import Place

SITES = ("attention", "mlp", "residual")  # in the order in which a layer computes them
Mask = Bool[ArrayLike, "n T"] | None  # false for padding, on either side


class Tokens(NamedTuple):
    """Rows of token ids. A row may hold several windows end to end, and no window sees another."""

    ids: Int[np.ndarray, "n T"]
    positions: Int[np.ndarray, "n T"]  # counts from 0 in each window, and is -1 for padding

    @classmethod
    def from_mask(cls, token_ids: Int[ArrayLike, "n T"], mask: Mask = None) -> "Tokens":
        """Returns rows of one window each."""
        ids = np.asarray(token_ids)
        if mask is not None and np.shape(mask) != ids.shape:
            raise BsfError(f"The mask has shape {np.shape(mask)}, and the token ids have {ids.shape}.")
        is_token = np.ones(ids.shape, bool) if mask is None else np.asarray(mask, bool)
        return cls(ids, np.where(is_token, is_token.cumsum(-1) - 1, -1).astype(np.int32))

    @property
    def last(self) -> Int[np.ndarray, " n"]:
        """The column of each row's last token, if it has one window."""
        return self.positions.argmax(1).astype(np.int32)

    @property
    def is_packed(self) -> bool:
        """Whether any row holds several windows."""
        return bool((self.positions == 0).sum(1).max() > 1)

    def check_positions(self) -> None:
        """Raises a `BsfError` unless the positions are as this class describes."""
        if self.positions.shape != self.ids.shape:
            raise BsfError(f"The positions have shape {self.positions.shape}, and the token ids have {self.ids.shape}.")
        is_token = self.positions != -1
        counted = self.positions[is_token]
        goes_on = np.diff(counted, prepend=-1) == 1
        first_of_each_row = self.positions[np.arange(len(is_token)), is_token.argmax(1)]
        if not (goes_on | (counted == 0)).all() or first_of_each_row.max() > 0:
            raise BsfError("Positions must count up from 0 in each window, and be -1 for padding.")


def depth(place: Place) -> int:
    """Returns a number that sorts places in the order in which the model reaches them."""
    return place.layer * len(SITES) + SITES.index(place.site)


class Output(enum.Enum):
    """What can be read at the end of the model."""

    LOGITS = enum.auto()  # [n, T, vocabulary], for the token after each position
    NEXT_LOGITS = enum.auto()  # [n, vocabulary], for the token after each row's last


LOGITS = Output.LOGITS
NEXT_LOGITS = Output.NEXT_LOGITS
Read = Place | Output


class Edit(NamedTuple):
    """A change to the activations at one site, made while the model runs.

    Attributes:
        layer: The layer, counted from zero.
        function: Takes the activations [n, T, d] and the token ids [n, T], and returns the new activations.
        site: `residual`, `mlp` or `attention`.
    """

    layer: int
    function: Callable[[np.ndarray, np.ndarray], ArrayLike]
    site: str = "residual"

    @property
    def place(self) -> Place:
        """Where the edit is made."""
        return Place(self.layer, self.site)

    def apply(self, activations: Float[np.ndarray, "n T d"], ids: Int[np.ndarray, "n T"]) -> Float[np.ndarray, "n T d"]:
        """Calls the function, and checks the shape of its result."""
        edited = np.asarray(self.function(activations, ids), np.float32)
        if edited.shape != activations.shape:
            raise BsfError(f"The edit's function must return shape {activations.shape}, not {edited.shape}.")
        return edited


class Replacement(NamedTuple):
    """An edit that puts given activations in the place of the model's own, which need not be computed."""

    layer: int
    activations: Float[ArrayLike, "n T d"]
    site: str = "residual"

    @property
    def place(self) -> Place:
        """Where the edit is made."""
        return Place(self.layer, self.site)


AnyEdit = Edit | Replacement
Cotangent = ArrayLike | Callable[[np.ndarray], ArrayLike]


def cotangent_at(values: Float[np.ndarray, "n ..."], cotangent: Cotangent) -> Float[np.ndarray, "n ..."]:
    """Returns a cotangent as an array, given the model's values at its place, and checks its shape."""
    array = np.asarray(cotangent(values) if callable(cotangent) else cotangent, np.float32)
    if array.shape != values.shape:
        raise BsfError(
            f"A cotangent must have the shape of the values at its place, {values.shape}, not {array.shape}."
        )
    return array


class PulledBack(NamedTuple):
    """The result of `LanguageModel.pull_back`, as float32 NumPy arrays."""

    values: dict[Read, Float[np.ndarray, "n ..."]]  # the model's, at each read and at each place of a cotangent
    gradients: dict[Place, Float[np.ndarray, "n T d"]]  # at each read
