"""Trains a dictionary from a config, and exports it."""

from bsf_jax.training.loop import train, train_together
from bsf_jax.training.run import Result

__all__ = ["Result", "train", "train_together"]
