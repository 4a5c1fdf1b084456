"""Puts a dictionary's reconstruction in place of a transformers model's activations, through hooks."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from bsf_jax.errors import BsfError
from bsf_jax.exchange.importers import UNKNOWN_SITE_ADVICE
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.torch.module import DictionaryModule, Edit, type_and_shape
from bsf_jax.torch.passes import Passes
from bsf_jax.torch.sites import (
    find_layers,
    find_sublayers,
    hook_output,
    is_transformers_model,
    models_around,
    some_tokens,
)

_is_finding_a_sublayer = contextvars.ContextVar("is_finding_a_sublayer", default=False)
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def spliced(model: Any, module: DictionaryModule, edit: Edit | None = None, keep_error: bool = False) -> Iterator[None]:
    """Inside a `with` block, puts the dictionary's reconstruction in place of the model's activations at its site.

    It works for calls of the model and for `model.generate`. These pass through unchanged: the tokens that open and
    close a window, such as BOS, a token that opens a sequence in their place, padding, and tokens that training would
    have masked.

    Args:
        model: A model from the transformers library, or a wrapper of one, such as PEFT's.
        module: What `load_module` returned. It may have another type and device than the model.
        edit: Takes the `Codes` of each pass, with leading axes [n, T], and returns those to decode in their place.
        keep_error: Add back what the dictionary fails to reconstruct, so that only `edit` changes anything.
    """
    site = _checked_site(model, module)
    layer = find_layers(model)[site.layer]
    passes = Passes(model, _delimiters(model, site))

    def replace(x: Tensor) -> Tensor | None:
        if _is_finding_a_sublayer.get():
            return None
        where = passes.tokens_to_replace()
        if where.numel() != x.shape[:-1].numel():
            raise BsfError(
                f"The model was given {tuple(where.shape)} tokens, but its activations have shape {tuple(x.shape)}. "
                "Hook `module.splice` yourself, and give it `where`."
            )
        by_token = x.reshape(*where.shape, x.shape[-1])  # some MLPs join the first two axes
        return module.splice(by_token, where, edit, keep_error).reshape(x.shape)

    with hook_output(_module_at(model, layer, site), replace), passes.watching(layer):
        yield


def _delimiters(model: Any, site: Site) -> Delimiters | None:
    """Returns those that the dictionary records. If it records none, BOS opens a window, where the model names one."""
    if isinstance(site.delimiters, Delimiters):
        return site.delimiters
    bos = getattr(model.config.get_text_config(), "bos_token_id", None)
    return Delimiters(opening=(bos,)) if isinstance(bos, int) else None


def _checked_site(model: Any, module: DictionaryModule) -> Site:
    """Returns the dictionary's site, after checking that the model has it."""
    if not isinstance(module, DictionaryModule):
        raise BsfError(f"module must come from load_module, and this is {type_and_shape(module)}.")
    if not is_transformers_model(model):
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


def _module_at(model: Any, layer: Any, site: Site) -> Any:
    """Returns the part of a layer whose output is the site."""
    if site.kind == "residual":
        return layer
    stack = models_around(model, layer)[-1]
    token_ids = some_tokens(model.config.get_text_config().vocab_size).to(model.device)
    before = _is_finding_a_sublayer.set(True)  # a dictionary that is already spliced in would hide how a layer adds up
    try:
        return find_sublayers(layer, lambda: stack(input_ids=token_ids))[site.kind]
    finally:
        _is_finding_a_sublayer.reset(before)
