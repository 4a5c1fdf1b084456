"""Turns a lens's results into HTML for Jupyter, and into plain text for a terminal."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jaxtyping import Float

from bsf_jax.analysis.descriptions.passages import shown_at

# Hues, in degrees.
RED = 30.0
ORANGE = 60.0
BLUE = 250.0


class Span(NamedTuple):
    """A token in running text, and how it is highlighted."""

    text: str
    strength: float  # from 0, which is no highlight, to 1
    hue: float  # in degrees
    note: str  # shown under the pointer


def html(template: str, **values: Any) -> str:
    """Fills one of the templates in `assets`. Every value is escaped."""
    return _environment().get_template(f"{template}.html").render(values)


def visible(token: str) -> str:
    r"""Returns a token so that it can be read alone, even if it is white space.

    >>> print(visible(" March"), visible("\n"), visible(" "), visible(""))
     March \n ␣ …
    """
    if not token:  # it holds only the start of a character
        return "…"
    if not token.strip(" "):
        return "␣" * len(token)
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in token)


def quoted(tokens: Sequence[str]) -> str:
    """Returns tokens for plain text, each in quotes."""
    return " ".join(map(repr, tokens))


def hues(plane: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, " n"]:
    """Returns the hue of each code, which is its angle in `BlockAxes.plane`, in degrees."""
    return np.degrees(np.arctan2(plane[:, 1], plane[:, 0])) % 360


def spans(tokens: list[str], strengths: np.ndarray, token_hues: np.ndarray, notes: Sequence[str]) -> list[Span]:
    """Returns highlighted text. Where several tokens share a character, it shows the strongest."""
    result = [Span(token, 0.0, 0.0, "") for token in tokens]
    for index, place in enumerate(shown_at(tokens)):
        if strengths[index] > result[place].strength:
            result[place] = Span(tokens[place], float(strengths[index]), float(token_hues[index]), notes[index])
    return result


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsf_jax.lens", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["visible"] = visible
    environment.globals.update(RED=RED, ORANGE=ORANGE, BLUE=BLUE)
    return environment
