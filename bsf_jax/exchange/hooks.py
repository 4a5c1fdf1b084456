"""Turns other tools' names for a place in a model into our sites.

A site is the residual stream that leaves a layer, or exactly what the layer's MLP or attention adds to that stream.
"""

import re

from bsf_jax.errors import BsfError
from bsf_jax.exchange.model_names import WITH_NORMS_AFTER_SUBLAYERS, WITH_PLAIN_SUBLAYERS, hub_name, is_in_family
from bsf_jax.formats.site import Site
from bsf_jax.place import place_of_hook

_INSIDE_A_LAYER = re.compile(
    r"((model|language_model|transformer|gpt_neox|decoder|backbone)\.)*(blocks|layers|h)\.(?P<layer>\d+)(\.(?P<part>.+))?"
)
# Other names for the hooks of TransformerLens, which hold in every model.
_HOOK_OF_PART = {
    "": "hook_resid_post",
    "hook_out": "hook_resid_post",
    "hook_in": "hook_resid_pre",
    "post_feedforward_layernorm": "hook_mlp_out",
}
# The sublayers themselves. Some models put their outputs through a norm, or scale them, before adding them.
_KIND_OF_SUBLAYER = {"mlp": "mlp", "attn": "attention", "self_attn": "attention", "attention": "attention"}


def site_of_hook(hook: str, model: str | None, revision: str | None, context_length: int | None) -> Site | None:
    """Returns the site that a TransformerLens hook, or the output of a transformers module, stands for.

    It raises for a place that is no site. It returns None if that depends on the model, and the model is not known.

    >>> site_of_hook("blocks.3.hook_mlp_out", "gpt2", None, 128).describe()
    'the MLP output of layer 3 of openai-community/gpt2'
    """
    model = hub_name(model or "")
    found = _INSIDE_A_LAYER.fullmatch(hook)
    if not found:
        raise not_a_site(hook)
    part = found["part"] or ""
    place = place_of_hook(f"blocks.{found['layer']}.{_HOOK_OF_PART.get(part, part)}")
    layer, kind = place or (int(found["layer"]), _kind_of_sublayer(hook, part, model))
    if not kind:
        return None
    revision = "" if revision in (None, "main") else str(revision)  # an empty one means the main branch
    return Site(model, revision, layer, context_length or 0, kind=kind)


def not_a_site(place: str) -> BsfError:
    """Returns the error for a dictionary that reads some other place in its model."""
    return BsfError(
        f"The dictionary reads {place}, which is not supported. It must read the residual stream that leaves a layer, "
        "or exactly what a layer's MLP or attention adds to that stream."
    )


def _kind_of_sublayer(hook: str, part: str, model: str) -> str | None:
    if part == "post_attention_layernorm" and is_in_family(WITH_NORMS_AFTER_SUBLAYERS, model):
        return "attention"  # in other models, the norm of this name comes before the MLP
    sublayer = part.removesuffix(".hook_out")
    if sublayer not in _KIND_OF_SUBLAYER:
        raise not_a_site(hook)
    if is_in_family(WITH_NORMS_AFTER_SUBLAYERS, model):
        raise not_a_site(f"{hook}, before the norm that {model} applies to it")
    return _KIND_OF_SUBLAYER[sublayer] if is_in_family(WITH_PLAIN_SUBLAYERS, model) else None
