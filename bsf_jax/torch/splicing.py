"""Puts a dictionary's reconstruction in place of a transformers model's activations, through hooks."""

import contextlib
import contextvars
import dataclasses
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from bsf_jax.errors import BsfError
from bsf_jax.formats.importers import UNKNOWN_SITE_ADVICE
from bsf_jax.formats.site import Site
from bsf_jax.torch.module import DictionaryModule, Edit, type_and_shape
from bsf_jax.torch_sites import find_layers, find_sublayers, hook_output

_is_finding_a_sublayer = contextvars.ContextVar("is_finding_a_sublayer", default=False)
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def spliced(model: Any, module: DictionaryModule, edit: Edit | None = None, keep_error: bool = False) -> Iterator[None]:
    """Inside a `with` block, puts the dictionary's reconstruction in place of the model's activations at its site.

    It works for calls of the model and for `model.generate`. These pass through unchanged: the first token of each
    sequence, any other BOS, padding, and tokens that training would have masked.

    Args:
        model: A model from the transformers library.
        module: What `load_module` returned. It may have another type and device than the model.
        edit: Takes the `Codes` of each pass, with leading axes [n, T], and returns those to decode in their place.
        keep_error: Add back what the dictionary fails to reconstruct, so that only `edit` changes anything.
    """
    site = _checked_site(model, module)
    signature = inspect.signature(model.forward)
    bos = getattr(model.config.get_text_config(), "bos_token_id", None)
    where: Bool[Tensor, "n T"] | None = None  # of the pass that is under way

    def before_pass(_model: Any, arguments: Any, keywords: Any) -> None:
        nonlocal where
        where = _tokens_to_replace(signature.bind_partial(*arguments).arguments | keywords, bos)

    def after_pass(*_: Any) -> None:
        nonlocal where
        where = None

    def replace(x: Tensor) -> Tensor | None:
        if _is_finding_a_sublayer.get():
            return None
        if where is None:
            raise BsfError(
                "A layer ran outside a call of the spliced model, so its tokens are unknown. "
                "Call the very model that was given to `spliced`, with gradient checkpointing off."
            )
        by_token = x.reshape(*where.shape, x.shape[-1])  # some MLPs join the first two axes
        return module.splice(by_token, where, edit, keep_error).reshape(x.shape)

    with (
        hook_output(_module_at(model, site), replace),
        model.register_forward_pre_hook(before_pass, with_kwargs=True),
        model.register_forward_hook(after_pass, always_call=True),
    ):
        yield


def _checked_site(model: Any, module: DictionaryModule) -> Site:
    """Returns the dictionary's site, after checking that the model has it."""
    if not isinstance(module, DictionaryModule):
        raise BsfError(f"module must come from load_module, and this is {type_and_shape(module)}.")
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "get_decoder")):
        raise BsfError(
            f"model must be from transformers, not {type_and_shape(model)}. Elsewhere, hook `module.splice`."
        )
    site = module.site
    if site is None:
        raise BsfError(f"The dictionary does not say where in a model it reads. {UNKNOWN_SITE_ADVICE}")
    config = model.config.get_text_config()
    width = module.frames.shape[2]
    if config.hidden_size != width or site.layer >= config.num_hidden_layers:
        raise BsfError(
            f"The dictionary reads {site.describe()}, of width {width}. "
            f"This model has {config.num_hidden_layers} layers, of width {config.hidden_size}."
        )
    if not site.matches(dataclasses.replace(site, model=model.name_or_path, revision="")):
        _log.warning(f"The dictionary was trained on {site.model}, and this model is {model.name_or_path}.")
    return site


def _module_at(model: Any, site: Site) -> Any:
    """Returns the part of the model whose output is the site."""
    config = model.config.get_text_config()
    layer = find_layers(model.get_decoder(), config.num_hidden_layers)[site.layer]
    if site.kind == "residual":
        return layer
    some_tokens = torch.arange(1, 9, device=model.device)[None]
    before = _is_finding_a_sublayer.set(True)  # a dictionary that is already spliced in would hide how a layer adds up
    try:
        return find_sublayers(layer, lambda: model(input_ids=some_tokens))[site.kind]
    finally:
        _is_finding_a_sublayer.reset(before)


def _tokens_to_replace(inputs: Mapping[str, Any], bos: object) -> Bool[Tensor, "n T"]:
    """Returns False for each sequence's first token, for BOS and for padding, from the arguments of one pass."""
    token_ids = inputs.get("input_ids")
    tokens = inputs["inputs_embeds"][..., 0] if token_ids is None else token_ids
    length = tokens.shape[1]
    where = torch.ones_like(tokens, dtype=torch.bool)
    if token_ids is not None and isinstance(bos, int):
        where &= token_ids != bos
    mask: Any = inputs.get("attention_mask")
    positions: Any = inputs.get("position_ids")
    if _has_two_axes(mask):  # it covers the cached tokens too
        is_after_the_first = mask.bool() & (mask.bool().cumsum(1) > 1)
        where &= is_after_the_first[:, -length:].to(where.device)
    if _has_two_axes(positions):  # `generate` gives padding the position 0, and a row may hold several sequences
        where &= positions.to(where.device) > 0
    if not _has_cached_tokens(inputs):
        where[:, 0] = False
    return where


def _has_cached_tokens(inputs: Mapping[str, Any]) -> bool:
    if (state := inputs.get("cache_params")) is not None:  # of a model with no attention, such as Mamba
        return state.has_previous_state()
    cache = inputs.get("past_key_values")
    return cache is not None and cache.get_seq_length() > 0


def _has_two_axes(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2
