"""Tells which tokens of a forward pass are text, from the arguments that a transformers model is called with.

A token is left alone only on evidence that it is padding or opens a sequence. When in doubt, it is text.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Delimiters
from bsf_jax.torch.sites import models_around

_NOT_A_CACHE = (type(None), int, float, str, Tensor, Mapping)  # a model's masks may come in a dict


class Passes:
    """Follows the calls of a model, and of the models inside it.

    A wrapper, such as PEFT's, may skip the outer ones. The innermost sees the tokens as the layers do, but an outer one
    may already have turned the mask into one of four axes.
    """

    def __init__(self, model: Any, delimiters: Delimiters | None):
        self._model = model
        self._delimiter_ids = [*delimiters.opening, *delimiters.closing] if delimiters else []
        self._is_first_token_text = delimiters is not None and not delimiters.opening
        self._calls: list[tuple[dict[str, Any], int | None]] = []  # under way: their arguments, and the tokens cached

    @contextlib.contextmanager
    def watching(self, layer: Any) -> Iterator[None]:
        """Inside a `with` block, follows the calls of every model that holds this layer."""
        with contextlib.ExitStack() as hooks:
            for model in models_around(self._model, layer):
                hooks.enter_context(model.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(model.register_forward_hook(self._leave, always_call=True))
            yield

    def tokens_to_replace(self) -> Bool[Tensor, "n T"]:
        """Returns False for each sequence's first token, for delimiters and for padding, in the current pass."""
        if not self._calls:
            raise BsfError(
                "A layer ran outside a call of the spliced model, so its tokens are unknown. "
                "Call the very model that was given to `spliced`, with gradient checkpointing off."
            )
        inputs, cached = self._calls[-1]
        where = ~self._is_delimiter(inputs)
        length = where.shape[1]
        masks = [arguments.get("attention_mask") for arguments, _ in reversed(self._calls)]
        padding = next((mask for mask in masks if _has_axes(mask, 2)), None)
        if self._is_first_token_text:
            return where if padding is None else where & padding[:, -length:].to(where)
        positions: Any = inputs.get("position_ids")
        if padding is not None:
            where &= _is_later_token(padding.bool(), length, cached).to(where.device)
        if positions is not None:  # `generate` gives padding the position 0, and a row may hold several sequences
            if positions.ndim == 3:  # time, height and width
                positions = positions.amax(0)
            where &= positions[..., -length:].to(where.device) > 0
        elif padding is None and _has_axes(masks[0], 4):
            where &= _sees_another_token(masks[0]).to(where.device)
        # Some caches say that they are empty when they are not, so positions count for more.
        if padding is None and cached == 0 and (positions is None or not _states(inputs)):
            where[:, 0] = False
        return where

    def _enter(self, model: Any, arguments: Any, keywords: Any) -> None:
        inputs = dict(zip(inspect.signature(model.forward).parameters, arguments, strict=False)) | keywords
        self._calls.append((inputs, _cached_tokens(inputs)))

    def _leave(self, *_: Any) -> None:
        del self._calls[-1:]

    @torch.no_grad()
    def _is_delimiter(self, inputs: Mapping[str, Any]) -> Bool[Tensor, "n T"]:
        """A pass that is given embeddings has no ids, so those are compared with the ids' own embeddings."""
        token_ids = inputs.get("input_ids")
        embeddings = inputs.get("inputs_embeds")
        if embeddings is None:
            if token_ids is None:
                raise BsfError("The model was given neither input_ids nor inputs_embeds, so its tokens are unknown.")
            return torch.isin(token_ids, token_ids.new_tensor(self._delimiter_ids))
        found = torch.zeros(embeddings.shape[:2], dtype=torch.bool, device=embeddings.device)
        embed = self._model.get_input_embeddings()
        for token_id in self._delimiter_ids:
            own = embed(torch.tensor([[token_id]], device=self._model.device)).to(embeddings)
            found |= torch.isclose(embeddings, own).all(-1)
        return found


def _states(inputs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments that may hold earlier tokens. The cache has had several names, so none is looked for."""
    return [value for value in inputs.values() if not isinstance(value, _NOT_A_CACHE)]


def _cached_tokens(inputs: Mapping[str, Any]) -> int | None:
    """Returns how many tokens came before this pass, or None if there may be some and their number is unknown."""
    states = _states(inputs)
    for state in states:
        if hasattr(state, "get_seq_length"):
            try:
                return int(state.get_seq_length())
            except ValueError:  # a cache with no attention, such as Mamba's, may not count its tokens
                return None if state.has_previous_state() else 0
    return None if states else 0


def _is_later_token(mask: Bool[Tensor, "n columns"], length: int, cached: int | None) -> Bool[Tensor, "n T"]:
    """Returns True for the tokens of this pass that are neither padding nor the first of their sequence.

    A mask may cover the cached tokens too, and the empty end of a static cache.
    """
    columns = mask.shape[1]
    if columns == length and cached != 0:  # it does not reach back to the first token
        return mask
    start = columns - length
    if cached is not None and cached < start and not mask[:, cached + length :].any():
        start = cached
    is_later = mask & (mask.cumsum(1) > 1)
    return is_later[:, start : start + length]


def _sees_another_token(mask: Shaped[Tensor, "n heads T keys"]) -> Bool[Tensor, "n T"]:
    """Reads a mask of booleans, or one that is added to the attention scores."""
    is_seen = mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask
    return is_seen[:, 0].count_nonzero(-1) > 1


def _has_axes(value: Any, count: int) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == count
