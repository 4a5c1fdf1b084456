"""Puts a dictionary's reconstruction in place of a transformers model's activations, through hooks."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Delimiters, Site, unknown_site
from bsf_jax.place import Place
from bsf_jax.torch.module import CodeEdit, DictionaryModule, type_and_shape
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
def spliced(
    model: Any, module: DictionaryModule, edit: CodeEdit | None = None, keep_error: bool = False
) -> Iterator[None]:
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
    reads, writes = _checked_sites(model, module)
    layers = find_layers(model)
    passes = Passes(model, _delimiters(model, reads))
    inputs: list[Tensor] = []  # from the place that it reads, until the pass reaches the place that it writes

    def read(x: Tensor) -> None:
        inputs[:] = [x]

    def write(target: Tensor) -> Tensor | None:
        if _is_finding_a_sublayer.get():
            return None
        x = inputs.pop()
        where = passes.tokens_to_replace()
        if where.numel() != x.shape[:-1].numel():
            raise BsfError(
                f"The model was given {tuple(where.shape)} tokens, but its activations have shape {tuple(x.shape)}. "
                "Hook `module.splice` yourself, and give it `where`."
            )
        x = x.reshape(*where.shape, -1)  # some MLPs join the first two axes
        return module.splice(x, where, edit, keep_error, target.reshape(x.shape)).reshape(target.shape)

    source, destination = (_module_at(model, layers, site.place) for site in (reads, writes))
    with hook_output(source, read), hook_output(destination, write), passes.watching(layers[writes.layer]):
        yield


def _delimiters(model: Any, site: Site) -> Delimiters | None:
    """Returns those that the dictionary records. If it records none, BOS opens a window, where the model names one."""
    if isinstance(site.delimiters, Delimiters):
        return site.delimiters
    bos = getattr(model.config.get_text_config(), "bos_token_id", None)
    return Delimiters(opening=(bos,)) if isinstance(bos, int) else None


def _checked_sites(model: Any, module: DictionaryModule) -> tuple[Site, Site]:
    """Returns where the dictionary reads and writes, after checking that the model has those places."""
    if not isinstance(module, DictionaryModule):
        raise BsfError(f"module must come from load_module, and this is {type_and_shape(module)}.")
    if not is_transformers_model(model):
        raise BsfError(
            f"model must be from transformers, not {type_and_shape(model)}. Elsewhere, hook `module.splice`."
        )
    site = module.reads
    if site is None or module.writes is None:
        raise unknown_site()
    config = model.config.get_text_config()
    width = module.frames.shape[2]
    if config.hidden_size != width or max(site.layer, module.writes.layer) >= config.num_hidden_layers:
        raise BsfError(
            f"The dictionary reads {site.describe()}, of width {width}. "
            f"This model has {config.num_hidden_layers} layers, of width {config.hidden_size}."
        )
    if not site.matches(dataclasses.replace(site, model=model.name_or_path, revision="")):
        _log.warning(f"The dictionary was trained on {site.model}, and this model is {model.name_or_path}.")
    if site.compute_dtype == "float32" and model.dtype.itemsize < 4:
        _log.warning(
            f"The dictionary was trained on a model in float32, and this one is in {model.dtype}. Rounding can "
            'outweigh the effect of an edit. To rule that out, load the model with dtype="float32".'
        )
    return site, module.writes


def _module_at(model: Any, layers: Any, place: Place) -> Any:
    """Returns the layer, or the part of it, whose output is the place."""
    layer = layers[place.layer]
    if place.site == "residual":
        return layer
    stack = models_around(model, layer)[-1]
    token_ids = some_tokens(model.config.get_text_config().vocab_size).to(model.device)
    before = _is_finding_a_sublayer.set(True)  # a dictionary that is already spliced in would hide how a layer adds up
    try:
        return find_sublayers(layer, lambda: stack(input_ids=token_ids))[place.site]
    finally:
        _is_finding_a_sublayer.reset(before)
