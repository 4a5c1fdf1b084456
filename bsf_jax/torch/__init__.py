"""A dictionary as a PyTorch module, and a way to put it inside a transformers model. Nothing here imports JAX."""

from bsf_jax.codes import Codes
from bsf_jax.torch.module import DictionaryModule, load_module
from bsf_jax.torch.splicing import spliced

__all__ = ["Codes", "DictionaryModule", "load_module", "spliced"]
