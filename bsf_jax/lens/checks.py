"""Checks of the arguments that users pass to a `Lens`. Each message names the argument."""

import math
import numbers
import os
import reprlib
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError


def path_or(name: str, value: Any, kind: type) -> None:
    """Refuses a value that is neither a path nor of this type."""
    if not isinstance(value, str | os.PathLike | kind):
        raise BsfError(f"{name} must be a path or a {kind.__name__}, not {type(value).__name__}.")


def whole_number(name: str, value: Any, least: int = 1, most: int = 10**6) -> int:
    """Returns `value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise BsfError(f"{name} must be a whole number from {least:,} to {most:,}, not {reprlib.repr(value)}.")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    """Returns `value` as a float, if it is a finite number."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise BsfError(f"{name} must be a finite number, not {reprlib.repr(value)}.")
    return float(value)


def code(name: str, value: Any, size: int) -> Float[np.ndarray, " b"]:
    """Returns `value` as the coordinates of a block with `size` dimensions. A latent's may be a bare number."""
    try:
        coordinates = np.atleast_1d(np.asarray(value, np.float32))
    except (TypeError, ValueError):
        coordinates = None
    if coordinates is None or coordinates.shape != (size,) or not np.isfinite(coordinates).all():
        found = reprlib.repr(value) if coordinates is None or coordinates.ndim < 2 else f"shape {coordinates.shape}"
        raise BsfError(f"{name} must have one finite number for each of the block's {size} dimensions, not {found}.")
    return coordinates
