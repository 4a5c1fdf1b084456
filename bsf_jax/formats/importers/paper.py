"""State dicts of the featurizers in the paper's code. They hold no k, and no mean or scale."""

import dataclasses
import importlib.util
import io
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.importers.common import UNCHANGED, Hints, check_tensors, untied

_THETA_GAIN = 10.0  # its default, which the state dict does not hold
_FREE = ("W_enc", "b_enc", "W_dec")  # of those whose encoder is not tied to their decoder
_OF_TRAINING = ("bandwidth", "inited", "log_lambda")


def read(path: Path, hints: Hints) -> DictionaryRecord:
    """Reads a state dict. Its tensors tell which featurizer saved it, and the hints must say the rest."""
    tensors = files.read_floats(path) if path.suffix == ".safetensors" else _weights_only(path)
    if not {"B_raw", "W_dec"} & tensors.keys() or "b_dec" in tensors:
        raise BsfError(f"{path} is not a state dict of the paper's featurizers. It holds {list(tensors)[:10]}.")
    if "B_raw" in tensors:
        check_tensors(path, tensors, ("B_raw", "log_gamma" if "log_gamma" in tensors else "gamma"))
    elif "raw_theta" in tensors:
        check_tensors(path, tensors, (*_FREE, "raw_theta"), _OF_TRAINING)
    else:
        check_tensors(path, tensors, _FREE, ["log_theta"])
    needs = {
        "--data, for the mean and scale of its training data, or --raw if it had none": hints.normalization,
        "--k, its l0": hints.k or {"raw_theta", "log_theta"} & tensors.keys(),
        "--block-size, its group_size": hints.block_size or {"B_raw", "raw_theta"} & tensors.keys(),
    }
    if hints.normalization is None or not all(needs.values()):
        lacking = "; ".join(need for need, is_met in needs.items() if not is_met)
        raise BsfError(f"{path} does not say all that is needed. Give `bsf import` {lacking}.")
    record = _grassmannian(tensors, hints) if "B_raw" in tensors else _free(tensors, hints)
    _, size, width = record.frames.shape
    if hints.block_size not in (None, size):
        raise BsfError(f"{path} has blocks of size {size}, and --block-size is {hints.block_size}.")
    mean = hints.normalization.mean
    if np.shape(mean) not in ((), (width,)):
        raise BsfError(f"{path} has width {width}, and the data has width {len(mean)}.")
    return dataclasses.replace(record, normalization=hints.normalization._replace(mean=np.broadcast_to(mean, width)))


def _grassmannian(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    if tensors["B_raw"].ndim != 3:
        raise BsfError(f"B_raw must have shape [G, d, b], not {tensors['B_raw'].shape}.")
    frames = np.ascontiguousarray(np.linalg.qr(tensors["B_raw"])[0].mT)
    gain = np.exp(tensors["log_gamma"]) if "log_gamma" in tensors else tensors["gamma"]
    if gain.size == 1:  # shared by all the blocks
        gain = gain.repeat(len(frames))
    return DictionaryRecord(frames, gain, UNCHANGED, hints.k, None, {}, {})


def _free(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    decoder = tensors["W_dec"]
    terms = tensors["W_enc"].T, tensors["b_enc"], decoder, np.zeros(decoder.shape[-1])
    size = hints.block_size or 1
    if "log_theta" in tensors:  # `paper_version=True`, which has one threshold for all the blocks
        threshold = np.exp(tensors["log_theta"]).repeat(len(decoder) // size)
        return untied("soft_group_lasso", *terms, subtracts_offset=True, block_size=size, threshold=threshold)
    if "raw_theta" not in tensors:
        return untied("vanilla", *terms, subtracts_offset=True, block_size=size, k=hints.k)
    threshold = np.logaddexp(0, _THETA_GAIN * tensors["raw_theta"])
    size = max(1, len(decoder) // len(threshold))
    return untied("group_lasso", *terms, subtracts_offset=True, block_size=size, threshold=threshold)


def _weights_only(path: Path) -> dict[str, np.ndarray]:
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"Reading {path} needs PyTorch: install bsf-jax with its `torch` extra.")

    import torch

    content = io.BytesIO(files.read_bytes(path))  # first, so that a read that fails is not called a bad file
    try:
        state = torch.load(content, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # it refuses, or fails, in many ways
        raise BsfError(f"{path} is not a state dict of tensors alone. Other pickles are never loaded.") from None
