"""Reads state dicts of the featurizers in the BSF paper's code. They hold no k, no mean and no scale."""

import dataclasses
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.exchange.importers.common import UNCHANGED, Autoencoder, Hints, check_tensors, to_record
from bsf_jax.exchange.importers.state_dicts import read_state_dict
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.listing import listed
from bsf_jax.formats.normalization import Normalization

_THETA_GAIN = 10.0  # the default of the group lasso's `gain`, which the state dict does not hold
_UNTIED_TENSORS = ("W_enc", "b_enc", "W_dec")
_TRAINING_TENSORS = ("bandwidth", "inited", "log_lambda")


def read(path: Path, hints: Hints) -> DictionaryRecord:
    """Reads a state dict. Its tensors tell which featurizer saved it, and the hints must say the rest."""
    tensors = read_state_dict(path)
    _check_names(path, tensors)
    normalization = _check_hints(path, tensors, hints)
    record = _grassmannian(tensors, hints) if "B_raw" in tensors else _untied(tensors, hints)
    _, size, width = record.frames.shape
    if hints.block_size not in (None, size):
        raise BsfError(f"{path} has blocks of size {size}, and --block-size is {hints.block_size}.")
    if np.shape(normalization.mean) not in ((), (width,)):
        raise BsfError(f"{path} has width {width}, and the data has width {len(normalization.mean)}.")
    mean = np.broadcast_to(normalization.mean, width)
    return dataclasses.replace(record, normalization=normalization._replace(mean=mean))


def _check_names(path: Path, tensors: dict[str, np.ndarray]) -> None:
    if "B_raw" in tensors:
        check_tensors(path, tensors, ("B_raw", "log_gamma" if "log_gamma" in tensors else "gamma"))
    elif "W_dec" not in tensors or "b_dec" in tensors:
        raise BsfError(f"{path} is not a state dict of the paper's featurizers. It holds {listed(tensors)}.")
    elif "raw_theta" in tensors:
        check_tensors(path, tensors, (*_UNTIED_TENSORS, "raw_theta"), optional=_TRAINING_TENSORS)
    else:
        check_tensors(path, tensors, _UNTIED_TENSORS, optional=["log_theta"])


def _check_hints(path: Path, tensors: dict[str, np.ndarray], hints: Hints) -> Normalization:
    """Raises unless the hints say all that the tensors do not. Returns their normalization."""
    has_thresholds = "raw_theta" in tensors or "log_theta" in tensors
    shows_block_size = "B_raw" in tensors or "raw_theta" in tensors
    lacking = []
    if hints.normalization is None:
        lacking.append("--data, for the mean and scale of its training data, or --raw if it had none")
    if not (hints.k or has_thresholds):
        lacking.append("--k, its l0")
    if not (hints.block_size or shows_block_size):
        lacking.append("--block-size, its group_size")
    if lacking or hints.normalization is None:
        raise BsfError(f"{path} does not say all that is needed. Give `bsf import` {'; '.join(lacking)}.")
    return hints.normalization


def _grassmannian(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    if tensors["B_raw"].ndim != 3:
        raise BsfError(f"B_raw must have shape [G, d, b], not {tensors['B_raw'].shape}.")
    frames = np.ascontiguousarray(np.linalg.qr(tensors["B_raw"]).Q.mT)
    gain = np.exp(tensors["log_gamma"]) if "log_gamma" in tensors else tensors["gamma"]
    if gain.size == 1:  # shared by all the blocks
        gain = gain.repeat(len(frames))
    return DictionaryRecord(frames, gain, UNCHANGED, k=hints.k, site=None, config={}, metrics={})


def _untied(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    """Returns a featurizer that has an encoder of its own: a vanilla one, or a group lasso."""
    decoder = tensors["W_dec"]
    weights = Autoencoder(tensors["W_enc"].T, tensors["b_enc"], decoder, np.zeros(decoder.shape[-1]))
    size = hints.block_size or 1
    if "log_theta" in tensors:  # `paper_version=True`, which has one threshold for all the blocks
        threshold = np.exp(tensors["log_theta"]).repeat(len(decoder) // size)
        return to_record("soft_group_lasso", weights._replace(threshold=threshold), block_size=size)
    if "raw_theta" in tensors:
        threshold = np.logaddexp(0, _THETA_GAIN * tensors["raw_theta"])  # softplus
        size = max(1, len(decoder) // len(threshold))
        return to_record("group_lasso", weights._replace(threshold=threshold), block_size=size)
    return to_record("vanilla", weights, block_size=size, k=hints.k)
