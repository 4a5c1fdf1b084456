"""Trains a dictionary from a config, and exports it. Read `loop.py` first, and then `step.py`."""

from bsf_jax.training.export import Result
from bsf_jax.training.loop import train, train_together

__all__ = ["Result", "train", "train_together"]
