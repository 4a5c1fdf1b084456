"""How a block looks in Jupyter: a drawing of its codes, the logit lens in each direction, and examples."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.encoded import Firing
from bsf_jax.errors import BsfError
from bsf_jax.lens import display
from bsf_jax.lens.corpus import leading_tokens
from bsf_jax.lens.resources import Resources

if TYPE_CHECKING:
    from bsf_jax.lens.block import Block, Logits

_SECTORS = 8  # of the block's plane; each gets a row and an example
_DRAWN_POINTS = 300
_NAMED_POINTS = 16
_LISTED_TOKENS = 5
# The room that a name takes in the drawing, in the units of `_Point`.
_LINE_HEIGHT = 0.08
_CHARACTER_WIDTH = 0.05


class _Direction(NamedTuple):
    """A row of the table: one direction inside the block."""

    name: str
    hue: float | None
    tokens: list[str]  # on which the block's code points this way
    logits: Logits | None  # None if the model is not at hand, or the direction is zero


class _Point(NamedTuple):
    """A code in the drawing. x and y run from about -1 to 1."""

    x: float
    y: float
    hue: float
    token: str


def block_html(block: Block, resources: Resources) -> str:
    """Returns the block's display. It shows what it can if the corpus or the model is missing."""
    problem = ""
    try:
        block.logits()
    except BsfError as error:
        problem = str(error)

    def logits(code: Float[np.ndarray, " b"]) -> Logits | None:
        return None if problem or not code.any() else block.logits(code, _LISTED_TOKENS)

    page = functools.partial(display.html, "block", block=block, has_corpus=resources.has_corpus, problem=problem)
    if not resources.has_examples(block.id):
        axes = np.eye(resources.dictionary.frames.shape[1])[: 0 if problem else block.size]
        directions = [_Direction(f"Axis {index}", None, [], logits(axis)) for index, axis in enumerate(axes)]
        return page(directions=directions, points=[], examples=[])

    mean = block.mean_code()
    directions = [_Direction("Mean", None, block.top_tokens(_LISTED_TOKENS), logits(mean))]
    if block.size == 1:
        return page(directions=directions, points=[], examples=block.examples(_SECTORS))

    firing = resources.corpus.firing(block.id)
    plane = BlockAxes.of(firing).plane(firing.coordinates)
    weights = firing.norms.astype(float) ** 4 + 1e-30  # weak codes are many, and say little
    examples = []
    for hue, inside in _sectors(plane).items():
        code = np.average(block.codes[inside], axis=0, weights=weights[inside])
        # What all sectors share would otherwise fill every row.
        difference = code - mean * (code @ mean) / max(mean @ mean, 1e-30)
        sector = Firing(firing.rows[inside], firing.coordinates[inside])
        tokens = leading_tokens(resources.corpus, sector, _LISTED_TOKENS)
        directions.append(_Direction(f"{hue:.0f}°", hue, tokens, logits(difference)))
        examples.append(block.example(inside[weights[inside].argmax()]))
    points, names = _drawing(block, plane, weights)
    return page(directions=directions, points=points, names=names, examples=examples)


def _sectors(plane: Float[np.ndarray, "n 2"]) -> dict[float, Int[np.ndarray, " m"]]:
    """Returns the hue at the middle of each sector that has codes, and which codes those are."""
    degrees = 360 / _SECTORS
    middles = np.round(display.hues(plane) / degrees) % _SECTORS * degrees
    return {middle: np.flatnonzero(middles == middle) for middle in np.unique(middles).tolist()}


def _drawing(
    block: Block, plane: Float[np.ndarray, "n 2"], weights: Float[np.ndarray, " n"]
) -> tuple[list[_Point], list[_Point]]:
    """Returns a weighted sample of the codes, and the mean places of the top tokens, as far as their names fit."""
    sample = np.argsort(np.random.default_rng(0).exponential(size=len(weights)) / weights)[:_DRAWN_POINTS]
    hues = display.hues(plane)
    # A few stray codes would squeeze the others into the centre, so the furthest may fall outside the drawing.
    places = plane / max(np.quantile(np.abs(plane[sample]).max(1), 0.95), 1e-30)
    points = [_Point(places[index, 0], places[index, 1], hues[index], block.tokens[index]) for index in sample]

    names: list[_Point] = []
    tokens = np.array(block.tokens, object)
    for token in block.top_tokens(_NAMED_POINTS):
        is_token = tokens == token
        x, y = np.average(places[is_token], axis=0, weights=weights[is_token])
        name = _Point(x, y, 0.0, token)
        if not any(_overlap(name, other) for other in names):
            names.append(name)
    return points, names


def _overlap(name: _Point, other: _Point) -> bool:
    mean_width = _CHARACTER_WIDTH * (len(name.token) + len(other.token)) / 2
    return abs(name.y - other.y) < _LINE_HEIGHT and abs(name.x - other.x) < mean_width
