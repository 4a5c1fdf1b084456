"""Gemma Scope's JumpReLU SAEs. Their paths say where they read."""

import re
import zipfile
from pathlib import Path

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.peers.common import Hints, not_the_residual, untied
from bsf_jax.formats.site import Site

WEIGHTS = ("params.npz", "params.safetensors")


def read(path: Path, hints: Hints) -> DictionaryRecord:
    where = "/".join(path.absolute().parts[-7:])
    if elsewhere := re.search(
        r"-(?:pt|it)-(mlp|att|transcoders)\b|/(mlp_out|attn_out|transcoder|clt|embedding)(_all)?/", where
    ):
        raise not_the_residual(elsewhere[1] or elsewhere[2])
    tensors = {name.lower(): tensor for name, tensor in _tensors(path).items()}
    if strangers := tensors.keys() - {"w_enc", "b_enc", "w_dec", "b_dec", "threshold"}:
        raise BsfError(f"{path} holds {min(strangers)}, which a JumpReLU SAE does not have.")
    layers = re.findall(r"layer_(\d+)", where)
    return untied(
        *("jumprelu_sae", tensors["w_enc"].T, tensors["b_enc"], tensors["w_dec"], tensors["b_dec"]),
        subtracts_offset=False,
        threshold=tensors["threshold"],
        site=Site(_model(where), "", int(layers[-1]), 1024) if layers else None,
    )


def _tensors(path: Path) -> dict[str, np.ndarray]:
    if path.suffix != ".npz":
        return files.read_floats(path)
    try:
        with path.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BsfError(f"{path} is damaged, or holds more than arrays: {error}") from None


def _model(where: str) -> str:
    if not (release := re.search(r"gemma-scope-(2-)?(\d+[bm])-(pt|it)", where)):
        return ""
    is_second, size, tuning = release.groups()
    # Of the pretrained models, only Gemma 3's from 1b upwards say so in their names.
    suffix = f"-{tuning}" if tuning == "it" or (is_second and size.endswith("b")) else ""
    return f"google/gemma-{3 if is_second else 2}-{size}{suffix}"
