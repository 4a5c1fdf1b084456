"""Trains a dictionary from a config, and exports it."""

from bsf_jax.training.run import Result, train

__all__ = ["Result", "train"]
