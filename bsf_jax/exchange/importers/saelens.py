"""Reads SAELens's folders: its SAEs and BSFs, as saved for inference or during training."""

import dataclasses
from pathlib import Path

import numpy as np

from bsf_jax.exchange.importers.common import (
    Autoencoder,
    check_tensors,
    from_gated,
    to_record,
    with_centred_input,
    with_unit_decoder,
)
from bsf_jax.exchange.importers.saelens_config import Config, read_config
from bsf_jax.exchange.importers.saelens_export import CONFIG, PROGRAM, WEIGHTS, write
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.normalization import Normalization

__all__ = ["CONFIG", "PROGRAM", "WEIGHTS", "read", "write"]

# Each architecture of SAELens, and our kind of dictionary that encodes in the same way.
_KINDS = {
    "standard": "jumprelu_sae",  # with thresholds of 0
    "gated": "jumprelu_sae",
    "jumprelu": "jumprelu_sae",
    "batchtopk": "jumprelu_sae",
    "matryoshka_batchtopk": "jumprelu_sae",
    "topk": "sae",
    "abstopk": "vanilla",
    "topk_bsf": "vanilla",
    "jumprelu_bsf": "group_lasso",
    "batchtopk_bsf": "batch_topk",
}
_DECODER_FACTORS = {"scaling_factor", "finetuning_scaling_factor"}  # early versions multiply each latent by these


def read(path: Path) -> DictionaryRecord:
    """Reads an SAE or a BSF from its file of weights, and the config beside it."""
    config = read_config(path.with_name(CONFIG), _KINDS)
    weights = _weights(path, config)
    if config.rescales_by_decoder_norm:
        weights = with_unit_decoder(weights, config.block_size)
    record = to_record(
        _KINDS[config.architecture],
        weights._replace(subtracts_offset=config.subtracts_offset),
        block_size=config.block_size,
        k=config.k,
        site=config.site,
        config={"saelens": config.as_written},
    )
    scale = np.float32(config.input_scale)
    normalization = Normalization(record.normalization.mean / scale, scale, np.float32(config.max_norm))
    record = dataclasses.replace(record, normalization=normalization)
    return with_centred_input(record) if config.is_centred else record


def _weights(path: Path, config: Config) -> Autoencoder:
    """Reads the weights, with the thresholds that the architecture uses at inference."""
    tensors = files.read_floats(path)
    architecture = config.architecture
    if architecture == "gated":
        own_names = ["b_gate", "b_mag", "r_mag"]
    elif "batchtopk" in architecture:
        own_names = ["b_enc", "topk_threshold"]
    elif "jumprelu" in architecture:
        own_names = ["b_enc", "log_threshold" if "log_threshold" in tensors else "threshold"]
    else:
        own_names = ["b_enc"]
    check_tensors(path, tensors, ["W_enc", "W_dec", "b_dec", *own_names], optional=_DECODER_FACTORS)

    decoder = tensors["W_dec"]
    for name in tensors.keys() & _DECODER_FACTORS:
        decoder = decoder * tensors[name][:, None]
    if architecture == "gated":
        gated = Autoencoder(tensors["W_enc"].T, tensors["b_mag"], decoder, tensors["b_dec"])
        return from_gated(gated, gate_bias=tensors["b_gate"], log_factor=tensors["r_mag"])

    num_blocks = len(decoder) // config.block_size
    threshold: np.ndarray | None
    if architecture == "standard":
        threshold = np.zeros(num_blocks)
    elif "topk_threshold" in tensors:  # one number, which stands in for the choice across a batch
        threshold = tensors["topk_threshold"].repeat(num_blocks)
    elif "log_threshold" in tensors:
        threshold = np.exp(tensors["log_threshold"])
    else:
        threshold = tensors.get("threshold")
    return Autoencoder(tensors["W_enc"].T, tensors["b_enc"], decoder, tensors["b_dec"], threshold)
