"""Runs Hugging Face models: the common families in JAX, and any other through PyTorch."""

import importlib.util
import logging
import os

from bsf_jax.errors import BsfError
from bsf_jax.lm.architectures import architecture_of
from bsf_jax.lm.in_jax import JaxModel
from bsf_jax.lm.model import Edit, Gradient, LanguageModel
from bsf_jax.lm.repository import Repository

__all__ = ["Edit", "Gradient", "LanguageModel", "load"]

_log = logging.getLogger(__name__)


def load(
    name: str | os.PathLike[str],
    revision: str | None = None,
    dtype: str = "float32",
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Opens a model by its name on the Hub or its local folder.

    `dtype` is that of its matmuls: float32, bfloat16, or auto, which is bfloat16 on an accelerator and float32 on CPU.
    """
    if backend not in ("auto", "jax", "torch"):
        raise BsfError(f"The back end must be auto, jax or torch, not {backend!r}.")
    repository, reason = Repository(os.fspath(name), revision, trust_remote_code), ""
    if backend != "torch":
        if not (lack := _lack_in_jax(repository)):
            return JaxModel(repository, dtype)
        reason = f"The JAX back end does not implement {lack}, which {name} uses. "
        if backend == "jax":
            raise BsfError(f"{reason}Use the torch back end.")
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"{reason}The torch back end needs PyTorch: install bsf-jax with its `torch` extra.")
    if reason:
        _log.info(f"{reason}It runs through PyTorch.")

    from bsf_jax.lm.in_torch import TorchModel

    return TorchModel(repository, dtype, may_use_cpu=backend == "torch")


def _lack_in_jax(repository: Repository) -> str | None:
    if repository.is_trusted and getattr(repository.config, "auto_map", None):
        return "remote code"
    try:
        architecture_of(repository.config)
    except BsfError as lack:
        return str(lack)
    return None
