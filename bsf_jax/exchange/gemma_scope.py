"""Reads Gemma Scope's JumpReLU SAEs. Their paths say where they read, and so do the configs of Gemma Scope 2."""

import re
from pathlib import Path

from bsf_jax.exchange.hooks import not_a_site, site_of_hook
from bsf_jax.exchange.weights import check_options, check_tensors, read_weights, to_record
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Site

_CONTEXT_LENGTH = 1024
_OPTIONS = ("hf_hook_point_in", "hf_hook_point_out", "model_name", "width", "l0")
_SUPPORTED = {"architecture": "jump_relu", "type": "sae", "affine_connection": False}
# Its MLP SAEs read the output of the norm that follows the MLP. Its attention SAEs read the heads, and are no site.
_KIND_OF_STREAM = {"res": "residual", "resid_post": "residual", "mlp": "mlp", "mlp_out": "mlp"}
_OTHER_STREAMS = dict.fromkeys(("att", "attn_out"), "the attention heads before their output projection (hook_z)")
# The ends of the folders' paths. In the Hub's cache, `snapshots/COMMIT` follows a repository's name.
_FIRST_RELEASE = re.compile(
    r"gemma-scope-(?P<model>\d+b-(pt|it))-(?P<stream>res|mlp|att|transcoders)(-canonical)?(/snapshots/\w+)?"
    r"/(layer_(?P<layer>\d+)|embedding)(/[^/]+){0,2}$"
)
_SECOND_RELEASE = re.compile(
    r"(gemma-scope-2-(?P<model>\d+[bm]-(pt|it))(/snapshots/\w+)?)?"
    r"/(?P<stream>resid_post|mlp_out|attn_out|transcoder|clt)(_all)?/layer_(?P<layer>\d+)[^/]*$"
)


def read(path: Path) -> DictionaryRecord:
    """Reads a JumpReLU SAE from its file of weights."""
    config = path.with_name("config.json")
    site = _site_in_config(config) if config.exists() else _site_in_path(paths.absolute(path.parent))
    tensors = {name.lower(): tensor for name, tensor in read_weights(path).items()}
    check_tensors(path, tensors, ("w_enc", "b_enc", "w_dec", "b_dec", "threshold"))
    return to_record("jumprelu_sae", tensors, site=site, subtracts_offset=False)


def _site_in_config(path: Path) -> Site | None:
    config = files.read_json(path)
    check_options(path, config, _OPTIONS, _SUPPORTED)
    hook = config["hf_hook_point_in"]
    if (config.get("hf_hook_point_out") or hook) != hook:
        raise not_a_site(f"{hook} and predicts another place, as a transcoder does")
    model = config.get("model_name") or ""
    if found := re.fullmatch(r"(google/)?gemma-v?3-(.+)", model):  # they spell it in several ways
        model = _gemma_3(found[2])
    return site_of_hook(hook.removesuffix(".output"), model, None, _CONTEXT_LENGTH)


def _site_in_path(folder: str) -> Site | None:
    """Returns the site that the path names, if any. A layer alone is not enough, as MLP SAEs have the same files."""
    if found := _FIRST_RELEASE.search(folder):
        model = f"google/gemma-2-{found['model'].removesuffix('-pt')}"
    elif found := _SECOND_RELEASE.search(folder):
        model = _gemma_3(found["model"]) if found["model"] else ""
    else:
        return None
    if found["layer"] is None:
        raise not_a_site("the embedding")
    stream = found["stream"]
    if stream not in _KIND_OF_STREAM:
        raise not_a_site(_OTHER_STREAMS.get(stream, "an MLP's input, as a transcoder does"))
    return Site(model, "", int(found["layer"]), _CONTEXT_LENGTH, kind=_KIND_OF_STREAM[stream])


def _gemma_3(size_and_tuning: str) -> str:
    """Returns a Gemma 3 model's name on the Hub. Of the pretrained ones, only the smallest has no `-pt` in it."""
    return f"google/gemma-3-{size_and_tuning}".replace("270m-pt", "270m")
