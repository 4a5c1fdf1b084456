"""Rotary positions, and the ways of stretching them over a longer context."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.errors import BsfError

_TRAINED_LENGTH = "original_max_position_embeddings"
_EVERY_KIND = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_KEYS = {
    "default": set(),
    "dynamic": {"factor"},  # it stretches only past the model's longest context, which is refused
    "linear": {"factor"},
    "llama3": {"factor", _TRAINED_LENGTH, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _TRAINED_LENGTH, "attention_factor", "beta_fast", "beta_slow"},
}


@dataclasses.dataclass(frozen=True)
class Rotary:
    """How fast each plane of a head turns with the position."""

    frequencies: tuple[float, ...]  # radians a position, for each plane of a head that turns
    amplitude: float = 1.0


def rotary_from(parameters: Mapping[str, Any], turned_width: int) -> Rotary:
    """Reads a config's `rope_parameters`. `turned_width` is the part of a head's width that turns."""
    kind = parameters["rope_type"]
    if kind not in _KEYS:
        raise BsfError(f"rope_type={kind!r}")
    for key in sorted(parameters.keys() - _EVERY_KIND - _KEYS[kind]):
        if parameters[key] is not None:
            raise BsfError(f"{key} in rope_parameters")
    planes = np.arange(turned_width // 2)
    factor = parameters.get("factor", 1.0)
    if factor is None:
        raise BsfError("rope_parameters with no factor")
    frequencies = parameters["rope_theta"] ** (-planes / len(planes))
    amplitude = 1.0
    slowed = np.full(len(planes), float(kind == "linear"))  # how far each plane is slowed by the whole factor
    if kind == "llama3":
        turns = frequencies * parameters[_TRAINED_LENGTH] / (2 * math.pi)
        slowed = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0])
    if kind == "yarn":
        turns_of_first = parameters[_TRAINED_LENGTH] / (2 * math.pi)
        fast, slow = (
            len(planes) * math.log(turns_of_first / turns, parameters["rope_theta"])
            for turns in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
        )
        first = max(math.floor(fast), 0)
        last = min(math.ceil(slow), turned_width - 1)
        slowed = np.clip((planes - first) / ((last - first) or 1e-3), 0, 1)
        amplitude = parameters.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Rotary(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude)


def rotate(x: Float[Array, "n heads T width"], positions: Int[Array, "n T"], rotary: Rotary) -> Array:
    """Turns each head's planes by its position. With P planes, plane i is columns i and i + P. Later columns stay."""
    planes = len(rotary.frequencies)
    angles = positions[:, None, :, None] * jnp.array(rotary.frequencies)
    cos = rotary.amplitude * jnp.cos(angles)
    sin = rotary.amplitude * jnp.sin(angles)
    first, second, rest = jnp.split(x, [planes, 2 * planes], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
