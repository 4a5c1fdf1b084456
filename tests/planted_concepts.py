"""Activations in which one block holds a number on an arc, or four classes on a ring. No training is needed."""

import dataclasses

import numpy as np

from bsf_jax.analysis import LabelledTokens
from tests.helpers import random_dictionary

BLOCK = 5
_TOKENS = 12_000  # so many that the standard deviation of a control is under 0.01


def planted_number():
    years = np.random.default_rng(0).uniform(1900, 2000, _TOKENS)
    return _planted(np.radians(2 * (years - 1900)), years, kind="number")


def planted_classes():
    labels = np.random.default_rng(0).integers(0, 4, _TOKENS)
    return _planted(labels * np.pi / 2, labels, kind="many_classes", classes=["north", "east", "south", "$west$"])


def _planted(angles, labels, **options):
    """The block's norm is the same for every label, and the other blocks hold only noise."""
    rng = np.random.default_rng(1)
    frames = np.linalg.qr(rng.standard_normal((30, 30)))[0].reshape(10, 3, 30).astype("f")
    dictionary = dataclasses.replace(random_dictionary(num_blocks=10, width=30), frames=frames, gain=np.ones(10, "f"))
    codes = rng.standard_normal((_TOKENS, 10, 3))
    codes[:, BLOCK] = 0.1 * codes[:, BLOCK] + 5 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    x = dictionary.normalization.undo(np.einsum("ngb,gbd->nd", codes, frames)).astype("f")
    return LabelledTokens.from_activations(dictionary, x, labels, np.arange(_TOKENS) // 20, **options)
