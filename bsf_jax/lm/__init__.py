"""Runs Hugging Face language models in JAX."""

from bsf_jax.lm.model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
