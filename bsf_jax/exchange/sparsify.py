"""Reads sparsify's folders. Each is named after the module that it reads, and the run's config lies beside it."""

import re
from pathlib import Path

from bsf_jax.exchange.hooks import not_a_site, site_of_hook
from bsf_jax.exchange.weights import check_options, check_tensors, read_weights, to_record
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Site

_TENSORS = ("encoder.weight", "encoder.bias", "W_dec", "b_dec")
_OPTIONS = ("k", "signed", "d_in", "num_latents", "expansion_factor", "normalize_decoder", "multi_topk")
_SUPPORTED = {"transcode": False, "skip_connection": False, "activation": "topk"}
_MODULE = re.compile(r"(.*\.)?((layers?|h|blocks?)\.\d+(\..*)?|embed_\w+|wte|wpe|ln_f|norm|final_layer_norm)")


def read(path: Path) -> DictionaryRecord:
    """Reads a TopK SAE from its file of weights."""
    config = files.read_json(path.with_name("cfg.json"))
    check_options(path.with_name("cfg.json"), config, _OPTIONS, _SUPPORTED)
    site = _site(paths.to_path(paths.absolute(path.parent)))
    tensors = read_weights(path)
    check_tensors(path, tensors, _TENSORS)
    kind = "vanilla" if config.get("signed") else "sae"
    return to_record(kind, tensors, k=config["k"], site=site, config={"sparsify": config})


def _site(folder: Path) -> Site | None:
    """Returns the site that the folder's name gives, or None if the folder has been renamed."""
    if re.fullmatch(r"seed\d+", folder.name):  # a run with several seeds has a folder for each inside the hook's
        folder = folder.parent
    run_config = folder.with_name("config.json")
    run = files.read_json(run_config) if run_config.exists() else {}
    if run.get("transcode"):  # early versions said so only here
        raise not_a_site(f"the input of {folder.name}, as a transcoder")
    if _MODULE.fullmatch(folder.name) or folder.name in run.get("hookpoints", ()):
        return site_of_hook(folder.name, run.get("model"), run.get("revision"), run.get("ctx_len"))
    return None
