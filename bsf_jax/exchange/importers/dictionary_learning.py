"""Reads the SAEs of the dictionary_learning library: an `ae.pt`, with the `config.json` of its trainer."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.exchange.importers.common import Autoencoder, check_tensors, from_gated, to_record, with_unit_decoder
from bsf_jax.exchange.importers.places import not_a_site, site_of_hook
from bsf_jax.exchange.importers.state_dicts import read_state_dict
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Site

WEIGHTS = "ae.pt"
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
    tensors = read_state_dict(path)
    check_tensors(path, tensors, _TENSORS[class_name], optional=_TRAINING_TENSORS if "TopK" in class_name else ())
    if "BatchTopK" in class_name and tensors["threshold"] < 0:
        raise BsfError(f"{path} has no threshold yet: it was saved before its trainer's threshold_start_step.")
    is_top_k = class_name == "AutoEncoderTopK"
    return to_record(
        "sae" if is_top_k else "jumprelu_sae",
        _weights(class_name, tensors),
        k=config["trainer"]["k"] if is_top_k else None,
        site=_site(folder, config),
        config={"dictionary_learning": config},
    )


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise BsfError(f"{path} is missing. dictionary_learning writes it beside {WEIGHTS}, to name the SAE's class.")
    config = files.read_json(path)
    trainer = config.get("trainer") if isinstance(config, dict) else None
    class_name = trainer.get("dict_class") if isinstance(trainer, dict) else None
    if not isinstance(class_name, str) or class_name not in _TENSORS:
        raise BsfError(f"{path} has trainer.dict_class={class_name!r}. We read {', '.join(_TENSORS)}.")
    return config


def _weights(class_name: str, tensors: dict[str, np.ndarray]) -> Autoencoder:
    """Returns the weights as the library uses them after `from_pretrained`."""
    if "W_enc" in tensors:
        return Autoencoder(
            encoder=tensors["W_enc"].T,
            bias=tensors["b_enc"],
            decoder=tensors["W_dec"],
            offset=tensors["b_dec"],
            threshold=np.ones_like(tensors["b_enc"]) * tensors["threshold"],
            subtracts_offset=class_name != "JumpReluAutoEncoder",
        )
    encoder = tensors["encoder.weight"]
    decoder = tensors["decoder.weight"].T
    if class_name == "GatedAutoEncoder":
        gated = Autoencoder(encoder, tensors["mag_bias"], decoder, tensors["decoder_bias"])
        return from_gated(gated, gate_bias=tensors["gate_bias"], log_factor=tensors["r_mag"])
    bias = tensors["encoder.bias"]
    zeros = np.zeros_like(bias)  # a ReLU is a JumpReLU with these thresholds
    if class_name == "AutoEncoder":
        return with_unit_decoder(Autoencoder(encoder, bias, decoder, tensors["bias"], zeros), block_size=1)
    if class_name == "AutoEncoderNew":
        return Autoencoder(encoder, bias, decoder, tensors["decoder.bias"], zeros, subtracts_offset=False)
    threshold = zeros + tensors["threshold"] if class_name == "BatchTopKSAE" else None
    return Autoencoder(encoder, bias, decoder, tensors["b_dec"], threshold)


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
