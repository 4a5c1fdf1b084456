"""Reads state dicts of the featurizers in the BSF paper's code. They hold no k, no mean and no scale."""

import dataclasses
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.exchange.weights import Tensors, check_tensors, read_weights, to_record
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.listing import listed
from bsf_jax.formats.normalization import UNCHANGED, Normalization

_THETA_GAIN = 10.0  # the default of the group lasso's `gain`, which the state dict does not hold
_UNTIED_TENSORS = ("W_enc", "b_enc", "W_dec")
_TRAINING_TENSORS = ("bandwidth", "inited", "log_lambda")


def read(path: Path, k: int | None, block_size: int | None, normalization: Normalization | None) -> DictionaryRecord:
    """Reads a state dict. Its tensors tell which featurizer saved it, and the user must say the rest."""
    tensors = read_weights(path)
    if "B_raw" not in tensors and ("W_dec" not in tensors or "b_dec" in tensors):
        raise BsfError(f"{path} is not a state dict of the paper's featurizers. It holds {listed(tensors)}.")
    lacking = []
    if normalization is None:
        lacking.append("--data, for the mean and scale of its training data, or --raw if it had none")
    if not (k or "raw_theta" in tensors or "log_theta" in tensors):
        lacking.append("--k, its l0")
    if not (block_size or "B_raw" in tensors or "raw_theta" in tensors):
        lacking.append("--block-size, its group_size")
    if lacking or normalization is None:
        raise BsfError(f"{path} does not say all that is needed. Give `bsf import` {'; '.join(lacking)}.")

    record = _grassmannian(path, tensors, k) if "B_raw" in tensors else _untied(path, tensors, k, block_size or 1)
    _, size, width = record.frames.shape
    if block_size not in (None, size):
        raise BsfError(f"{path} has blocks of size {size}, and --block-size is {block_size}.")
    if np.shape(normalization.mean) not in ((), (width,)):
        raise BsfError(f"{path} has width {width}, and the data has width {len(normalization.mean)}.")
    mean = np.broadcast_to(normalization.mean, width)
    return dataclasses.replace(record, normalization=normalization._replace(mean=mean))


def _grassmannian(path: Path, tensors: Tensors, k: int | None) -> DictionaryRecord:
    check_tensors(path, tensors, ("B_raw", "log_gamma" if "log_gamma" in tensors else "gamma"))
    if tensors["B_raw"].ndim != 3:
        raise BsfError(f"B_raw must have shape [G, d, b], not {tensors['B_raw'].shape}.")
    frames = np.ascontiguousarray(np.linalg.qr(tensors["B_raw"]).Q.mT)
    gain = np.exp(tensors["log_gamma"]) if "log_gamma" in tensors else tensors["gamma"]
    if gain.size == 1:  # shared by all the blocks
        gain = gain.repeat(len(frames))
    return DictionaryRecord(frames, gain, UNCHANGED, k=k, site=None, config={}, metrics={})


def _untied(path: Path, tensors: Tensors, k: int | None, block_size: int) -> DictionaryRecord:
    """Returns a featurizer that has an encoder of its own: a group lasso, or a vanilla one."""
    if "raw_theta" in tensors:
        check_tensors(path, tensors, (*_UNTIED_TENSORS, "raw_theta"), optional=_TRAINING_TENSORS)
        threshold = np.logaddexp(0, _THETA_GAIN * tensors["raw_theta"])  # softplus
        block_size = max(1, len(tensors["W_dec"]) // len(threshold))
        return to_record("group_lasso", tensors | {"threshold": threshold}, block_size=block_size)
    check_tensors(path, tensors, _UNTIED_TENSORS, optional=["log_theta"])
    if "log_theta" in tensors:  # it was made with `paper_version=True`
        threshold = np.exp(tensors["log_theta"])
        return to_record("soft_group_lasso", tensors | {"threshold": threshold}, block_size=block_size)
    return to_record("vanilla", tensors, block_size=block_size, k=k)
