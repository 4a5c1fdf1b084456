"""Runs Hugging Face models: the common architectures in JAX, and any other through PyTorch."""

import importlib.util
import logging
import os

from bsf_jax.errors import BsfError
from bsf_jax.lm.architectures import decoder_spec
from bsf_jax.lm.in_jax import JaxModel
from bsf_jax.lm.model import Gradient, LanguageModel
from bsf_jax.lm.reads_and_edits import LOGITS, NEXT_LOGITS, Edit, Replacement, Tokens
from bsf_jax.lm.repository import Repository
from bsf_jax.place import Place

__all__ = ["LOGITS", "NEXT_LOGITS", "Edit", "Gradient", "LanguageModel", "Place", "Replacement", "Tokens", "load"]

_log = logging.getLogger(__name__)


def load(
    name: str | os.PathLike[str],
    revision: str | None = None,
    dtype: str = "float32",
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Opens a model. Its weights are read when they are first needed.

    Args:
        name: Its name on the Hugging Face Hub, or its folder.
        revision: A branch, tag or commit on the Hub.
        dtype: The type of its matmuls: `float32`, `bfloat16`, or `auto` (bfloat16 on an accelerator, float32 on CPU).
        backend: `jax`, `torch`, or `auto`, which takes JAX if that implements the model.
        trust_remote_code: Whether code from the model's repository may run.

    >>> import tempfile, transformers
    >>> folder = tempfile.TemporaryDirectory()
    >>> config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, vocab_size=10, bos_token_id=0, eos_token_id=0)
    >>> transformers.GPT2LMHeadModel(config).save_pretrained(folder.name)
    >>> load(folder.name).activations([[0, 4, 7]], layer=1, site="mlp").shape
    (1, 3, 8)
    >>> folder.cleanup()
    """
    if backend not in ("auto", "jax", "torch"):
        raise BsfError(f"The back end must be auto, jax or torch, not {backend!r}.")
    repository = Repository(os.fspath(name), revision, trust_remote_code)
    reason = ""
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
    """Names what the model uses and the JAX back end lacks, or returns None."""
    if repository.is_trusted and getattr(repository.config, "auto_map", None):
        return "remote code"
    if repository.adapter_files:
        return "an adapter"
    try:
        decoder_spec(repository.config)
    except BsfError as lack:
        return str(lack)
    return None
