"""State dicts of the three featurizers in the paper's code. They hold no k, and no mean or scale."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.peers.common import Hints, untied

_THETA_GAIN = 10.0  # its default, which the state dict does not hold


def read(path: Path, hints: Hints) -> DictionaryRecord:
    tensors = files.read_floats(path) if path.suffix == ".safetensors" else _weights_only(path)
    if not {"B_raw", "W_dec"} & tensors.keys() or "b_dec" in tensors:
        raise BsfError(f"{path} is not a state dict of the paper's featurizers. It holds {list(tensors)[:10]}.")
    needs = {
        "--data, for the mean and scale of its training data, or --raw if it had none": hints.normalization,
        "--k, its l0": hints.k or "raw_theta" in tensors,
        "--block-size, its group_size": hints.block_size or {"B_raw", "raw_theta"} & tensors.keys(),
    }
    if hints.normalization is None or not all(needs.values()):
        lacking = "; ".join(need for need, is_met in needs.items() if not is_met)
        raise BsfError(f"{path} does not say all that is needed. Give `bsf import` {lacking}.")
    record = _grassmannian(tensors, hints) if "B_raw" in tensors else _free(tensors, hints)
    mean, width = hints.normalization.mean, record.frames.shape[2]
    if np.shape(mean) not in ((), (width,)):
        raise BsfError(f"{path} has width {width}, and the data has width {len(mean)}.")
    return dataclasses.replace(record, normalization=hints.normalization._replace(mean=np.broadcast_to(mean, width)))


def _grassmannian(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    frames = np.ascontiguousarray(np.linalg.qr(tensors["B_raw"])[0].mT)
    gain = np.exp(tensors["log_gamma"]) if "log_gamma" in tensors else tensors["gamma"]
    assert hints.normalization
    return DictionaryRecord(frames, np.resize(gain, len(frames)), hints.normalization, hints.k, None, {}, {})


def _free(tensors: dict[str, np.ndarray], hints: Hints) -> DictionaryRecord:
    decoder = tensors["W_dec"]
    terms = tensors["W_enc"].T, tensors["b_enc"], decoder, np.zeros(decoder.shape[-1])
    if "raw_theta" not in tensors:
        return untied("vanilla", *terms, subtracts_offset=True, block_size=hints.block_size or 1, k=hints.k)
    threshold = np.logaddexp(0, _THETA_GAIN * tensors["raw_theta"])
    size = max(1, len(decoder) // len(threshold))
    return untied("group_lasso", *terms, subtracts_offset=True, block_size=size, threshold=threshold)


def _weights_only(path: Path) -> dict[str, np.ndarray]:
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"Reading {path} needs PyTorch: install bsf-jax with its `torch` extra.")

    import torch

    try:
        with path.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # it refuses, or fails, in many ways
        raise BsfError(f"{path} is not a state dict of tensors alone. Other pickles are never loaded.") from None
