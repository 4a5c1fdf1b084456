"""Activations with a known truth. `data.path=synthetic:NAME:option=value:...` trains on them."""

import dataclasses
from typing import Any

from bsf_jax.config import parse_count
from bsf_jax.errors import BsfError
from bsf_jax.synthetic.factors import Manifolds, Subspaces
from bsf_jax.synthetic.latching import Latching

__all__ = ["Latching", "Manifolds", "Subspaces", "parse"]

PREFIX = "synthetic:"
_MODELS: dict[str, Any] = {"latching": Latching, "manifolds": Manifolds, "subspaces": Subspaces}
_MOST = {"tokens": 2**32, "seed": 2**32, "width": 2**14, "factors": 2**12, "features": 2**12}


def parse(text: str) -> Latching | Manifolds | Subspaces:
    """Returns the generator that a `data.path` names. It holds the planted truth, and has `sample(count, rng)`.

    Args:
        text: `synthetic:NAME`, and then any number of `:option=value`.

    >>> parse("synthetic:subspaces:factors=12:width=32").frames.shape
    (12, 6, 32)
    """
    name, *options = text.removeprefix(PREFIX).split(":")
    if name not in _MODELS:
        raise BsfError(f"{text} names none of {', '.join(_MODELS)}.")
    settings = {field.name: field.default for field in dataclasses.fields(_MODELS[name])}
    for option in options:
        key, _, value = option.partition("=")
        if key not in settings:
            raise BsfError(f"{name} has no option {key!r}. It has {', '.join(settings)}.")
        is_integer = isinstance(settings[key], int)
        try:
            number = parse_count(value) if is_integer else float(value)
        except ValueError:
            raise BsfError(f"In {text}, {key} must be a number like {settings[key]}, not {value!r}.") from None
        least = 1 if is_integer and key != "seed" else 0
        most = _MOST.get(key, 10**6)
        if not least <= number <= most:
            raise BsfError(f"In {text}, {key} must be from {least} to {most:,}.")
        settings[key] = number
    return _MODELS[name](**settings)
