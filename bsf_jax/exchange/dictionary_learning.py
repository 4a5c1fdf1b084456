"""Reads the SAEs of the dictionary_learning library: an `ae.pt`, with the `config.json` of its trainer."""

import re
from pathlib import Path
from typing import Any

from bsf_jax.errors import BsfError
from bsf_jax.exchange.hooks import not_a_site, site_of_hook
from bsf_jax.exchange.weights import check_tensors, read_weights, to_record
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Site

CHECKPOINT = re.compile(r"ae_\d+\.pt")

_LINEAR = ("encoder.weight", "encoder.bias", "decoder.weight")
_MATRICES = ("W_enc", "b_enc", "W_dec", "b_dec")
# The tensors of each of the library's classes.
_TENSORS = {
    "AutoEncoder": (*_LINEAR, "bias"),
    "AutoEncoderNew": (*_LINEAR, "decoder.bias"),
    "AutoEncoderTopK": (*_LINEAR, "b_dec"),
    "BatchTopKSAE": (*_LINEAR, "b_dec", "threshold"),
    "GatedAutoEncoder": ("encoder.weight", "decoder.weight", "decoder_bias", "gate_bias", "mag_bias", "r_mag"),
    "JumpReluAutoEncoder": (*_MATRICES, "threshold"),
    "MatryoshkaBatchTopKSAE": (*_MATRICES, "threshold"),
}
_TRAINING_TENSORS = ("k", "threshold", "group_sizes")  # some TopK classes save these, and do not need them to encode
# The library leaves the name of the place to its user. These are the usual ones, as in `resid_post_layer_3`.
_PLACE = re.compile(r"(?P<stream>resid_post|resid_out|mlp_out|attn_out)_layer_?(?P<layer>\d+)")
_MODULE_OF_STREAM = {"resid_post": "", "resid_out": "", "mlp_out": ".mlp", "attn_out": ".attn"}


def read(path: Path) -> DictionaryRecord:
    """Reads an SAE from its `ae.pt`, or from one of the files in the `checkpoints` folder beside that."""
    folder = paths.to_path(paths.absolute(path.parent))
    if folder.name == "checkpoints":
        folder = folder.parent
    config = _read_config(folder / "config.json")
    class_name = config["trainer"]["dict_class"]
    tensors = read_weights(path)
    check_tensors(path, tensors, _TENSORS[class_name], optional=_TRAINING_TENSORS if "TopK" in class_name else ())
    if "BatchTopK" in class_name and tensors["threshold"] < 0:
        raise BsfError(f"{path} has no threshold yet: it was saved before its trainer's threshold_start_step.")
    is_top_k = class_name == "AutoEncoderTopK"
    return to_record(
        "sae" if is_top_k else "jumprelu_sae",
        tensors,
        k=config["trainer"]["k"] if is_top_k else None,
        site=_site(folder, config),
        config={"dictionary_learning": config},
        subtracts_offset=class_name not in ("AutoEncoderNew", "JumpReluAutoEncoder"),
        has_unit_decoder=class_name == "AutoEncoder",
    )


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise BsfError(f"{path} is missing. dictionary_learning writes it beside ae.pt, to name the SAE's class.")
    config = files.read_json(path)
    trainer = config.get("trainer") if isinstance(config, dict) else None
    class_name = trainer.get("dict_class") if isinstance(trainer, dict) else None
    if not isinstance(class_name, str) or class_name not in _TENSORS:
        raise BsfError(f"{path} has trainer.dict_class={class_name!r}. We read {', '.join(_TENSORS)}.")
    return config


def _site(folder: Path, config: dict[str, Any]) -> Site | None:
    """Returns the site that `submodule_name` gives, or else the name of the folder above. None if neither does."""
    trainer = config["trainer"]
    buffer = config.get("buffer") or {}
    if buffer.get("io") == "in_and_out":
        raise not_a_site("a module's input and predicts its output, as a transcoder does")
    found = _PLACE.fullmatch(str(trainer.get("submodule_name") or folder.parent.name))
    if not found or buffer.get("io", "out") != "out":
        return None
    module = f"layers.{found['layer']}{_MODULE_OF_STREAM[found['stream']]}"  # it reads modules of transformers
    return site_of_hook(module, trainer.get("lm_name"), None, buffer.get("ctx_len"))
