"""Reads the files that `torch.save` writes, without running any code that they hold."""

import importlib.util
import io
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a state dict in float32. A `.safetensors` file needs no PyTorch."""
    if path.suffix == ".safetensors":
        return files.read_floats(path)
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"Reading {path} needs PyTorch: install bsf-jax with its `torch` extra.")

    import torch

    content = io.BytesIO(files.read_bytes(path))  # first, so that a read that fails is not called a bad file
    try:
        state = torch.load(content, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    except Exception:  # it refuses, or fails, in many ways
        raise BsfError(f"{path} is not a state dict of tensors alone. Other pickles are never loaded.") from None
