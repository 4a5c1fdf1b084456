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
    name, *options = text.removeprefix(PREFIX).split(":")
    if name not in _MODELS:
        raise BsfError(f"{text} names none of {', '.join(_MODELS)}.")
    settings = {field.name: field.default for field in dataclasses.fields(_MODELS[name])}
    for key, _, value in (option.partition("=") for option in options):
        if key not in settings:
            raise BsfError(f"{name} has no option {key!r}. It has {', '.join(settings)}.")
        try:
            settings[key] = number = parse_count(value) if isinstance(settings[key], int) else float(value)
        except ValueError:
            raise BsfError(f"In {text}, {key} must be a number like {settings[key]}, not {value!r}.") from None
        least = int(isinstance(number, int) and key != "seed")
        if not least <= number <= _MOST.get(key, 1e6):
            raise BsfError(f"In {text}, {key} must be from {least} to {_MOST.get(key, 10**6):,}.")
    return _MODELS[name](**settings)
