"""A place in a language model: a layer, and a site in that layer."""

import re
from typing import NamedTuple

# `residual` is the residual stream that leaves the layer, before any final norm. `mlp` and `attention` are what that
# sublayer adds to the residual stream, after any norm on its output. Each has a hook in TransformerLens.
HOOKS = {"residual": "hook_resid_post", "mlp": "hook_mlp_out", "attention": "hook_attn_out"}
SITE_KINDS = tuple(HOOKS)


class Place(NamedTuple):
    """A site in one layer. Layers are counted from zero."""

    layer: int
    site: str = "residual"


def place_of_hook(name: str) -> Place | None:
    """Returns the place that a TransformerLens hook reads, or None if it is no place of ours.

    >>> place_of_hook("blocks.3.hook_resid_pre"), place_of_hook("hook_embed")
    (Place(layer=2, site='residual'), None)
    """
    found = re.fullmatch(r"blocks\.(\d+)\.(\w+)", name)
    if not found:
        return None
    layer = int(found[1])
    if found[2] == "hook_resid_pre" and layer > 0:  # what enters a layer is what left the one before
        return Place(layer - 1)
    return next((Place(layer, site) for site, hook in HOOKS.items() if hook == found[2]), None)
