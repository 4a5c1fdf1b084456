"""Reads SAELens's folders: its SAEs and BSFs, as saved for inference or during training."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from bsf_jax.exchange import saelens_config
from bsf_jax.exchange.saelens_export import CONFIG
from bsf_jax.exchange.weights import Tensors, check_tensors, read_weights, to_record, with_centred_input
from bsf_jax.formats import paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.normalization import Normalization

_DECODER_FACTORS = {"scaling_factor", "finetuning_scaling_factor"}  # early versions multiply each latent by these


def read(path: Path) -> DictionaryRecord:
    """Reads an SAE or a BSF from its file of weights, and the config beside it."""
    written = saelens_config.read(path.with_name(CONFIG))
    options = written | (written.get("metadata") or {})  # before version 6, it all lay at the top
    architecture, k = saelens_config.architecture(path.with_name(CONFIG), written)
    folder = paths.absolute(path.parent)
    scale = np.float32(saelens_config.input_scale(folder, options))
    site = saelens_config.site(options)
    record = to_record(
        saelens_config.KIND_OF[architecture],
        _tensors(path, architecture),
        block_size=written["block_size"] if architecture.endswith("_bsf") else 1,
        k=k,
        site=site,
        config={"saelens": written},
        subtracts_offset=written.get("apply_b_dec_to_input", True),
        has_unit_decoder="topk" in architecture and bool(written.get("rescale_acts_by_decoder_norm")),
    )
    max_norm = np.float32(options.get("max_norm") or math.inf)  # only our own exports record a mask
    normalization = Normalization(record.normalization.mean / scale, scale, max_norm)
    record = dataclasses.replace(record, normalization=normalization)
    return with_centred_input(record) if saelens_config.is_centred(folder, options) else record


def _tensors(path: Path, architecture: str) -> Tensors:
    """Reads the weights, with the thresholds that the architecture uses at inference."""
    tensors = read_weights(path)
    if "jumprelu" in architecture and "log_threshold" in tensors:  # as saved during training
        tensors["threshold"] = np.exp(tensors.pop("log_threshold"))
    names = ["W_enc", "W_dec", "b_dec"]
    names += ["b_gate", "b_mag", "r_mag"] if architecture == "gated" else ["b_enc"]
    if "batchtopk" in architecture:
        names.append("topk_threshold")  # one number, which stands in for the choice across a batch
    if "jumprelu" in architecture:
        names.append("threshold")
    check_tensors(path, tensors, names, optional=_DECODER_FACTORS)
    for name in tensors.keys() & _DECODER_FACTORS:
        tensors["W_dec"] = tensors["W_dec"] * tensors[name][:, None]
    return tensors
