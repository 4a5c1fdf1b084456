"""What the figures are drawn with: panels, colours, and named points."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bsf_jax.report.packing import data_url

PALETTE = (
    *("#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0", "#ff8ab7", "#9c6b4e", "#97bbf5", "#1b8a80"),
    *("#b8c236", "#c8385f", "#6a5fb8"),
)
UNLABELLED = "#d3d6dc"
_LETTER_WIDTH = 4.6  # of a label, in typographic points
_LINE_HEIGHT = 8
# The two matrices that define the Oklab colour space.
_CONES_OF_OKLAB = np.array([[1, 0.3963, 0.2158], [1, -0.1056, -0.0639], [1, -0.0895, -1.2915]])
_RGB_OF_CONES = np.array([[4.0767, -3.3077, 0.2310], [-1.2684, 2.6098, -0.3413], [-0.0042, -0.7034, 1.7076]])


class _NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    """Returns the content of a PNG file."""
    return _saved(figure, format="png", dpi=140)


def as_url(figure: Figure) -> str:
    """Returns a URL that holds the figure as an SVG file, which is the same on every run."""
    with matplotlib.rc_context({"svg.hashsalt": "bsf"}):
        return data_url(_saved(figure, format="svg", metadata={"Date": None}), "image/svg+xml")


def panels(count: int, columns: int, width: float = 3.3, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """Returns a figure with a grid of panels. `width` and `height` are those of one panel, in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = _NotebookFigure(figsize=(columns * width, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number) for number in range(1, count + 1)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, axes


def direction_colours(plane: Float[np.ndarray, "... 2"]) -> Float[np.ndarray, "... 3"]:
    """Returns an RGB colour for each point. Its angle gives the hue, and it fades to grey within 1 of the origin.

    The full colours are CSS's `oklch(0.72 0.17 angle)`. They are equally bright, so none looks stronger than another.
    """
    chroma = 0.17 * plane / np.maximum(np.linalg.norm(plane, axis=-1, keepdims=True), 1)
    oklab = np.insert(chroma, 0, 0.72, axis=-1)
    linear_rgb = (oklab @ _CONES_OF_OKLAB.T) ** 3 @ _RGB_OF_CONES.T
    return linear_rgb.clip(0, 1) ** (1 / 2.2)


def frame_points(panel: Axes, points: Float[np.ndarray, "m 2"], margin: float) -> None:
    """Makes a panel a square around the points, at one scale on both axes. `margin` is a share of their extent."""
    x, y = (points.min(0) + points.max(0)) / 2
    reach = (0.5 + margin) * (np.ptp(points, axis=0).max() or 1)
    panel.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal", xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color="#e3e5ea")


def name_points(panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str], side: float) -> None:
    """Puts each label in the nearest free place around its point. Call it after the panel's limits are set.

    `side` is about how wide the panel will be once the figure is laid out. All lengths are in typographic points.
    """
    places = side * (panel.transLimits.transform(points) - 0.5)
    steps = np.array([(x, y) for x in range(-48, 49, 8) for y in range(-54, 55, 9) if y or abs(x) > 8])
    steps = steps[np.argsort(np.hypot(*steps.T) - 0.01 * steps[:, 1])]  # nearest first, and above before below
    taken = [(*place, 1.0) for place in places]  # the centre and the half width of each thing drawn
    for label, point, place in zip(map(_visible, labels), points, places, strict=True):
        half_width = _LETTER_WIDTH * len(label) / 2 + 1
        boxes = np.array(taken)
        spots = place + steps
        gaps = np.abs(spots[:, None] - boxes[:, :2])
        collides = ((gaps[..., 0] < half_width + boxes[:, 2]) & (gaps[..., 1] < _LINE_HEIGHT)).any(1)
        is_outside = (np.abs(spots) + np.array([half_width, _LINE_HEIGHT / 2]) > 0.49 * side).any(1)
        step = steps[(collides | is_outside).argmin()]
        taken.append((*(place + step), half_width))
        leader = {"arrowstyle": "-", "color": "#c9cdd6", "lw": 0.5, "shrinkA": 0} if np.hypot(*step) > 20 else None
        text = panel.annotate(label, point, tuple(step), textcoords="offset points", arrowprops=leader)
        text.set(ha="center", va="center", size=7.5, parse_math=False, in_layout=False)


def inert(text: str) -> str:
    """Escapes a user's text. A legend would read dollar signs as mathematics, and skip a label that starts with _."""
    return " " + text.replace("$", r"\$")


def _visible(token: str) -> str:
    """Returns a token as a label. White space and control characters are spelled out."""
    stripped = token.strip()
    return stripped if stripped and stripped.isprintable() else repr(token)


def _saved(figure: Figure, **options: object) -> bytes:
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:  # tokens may be in scripts that the font lacks
        figure.savefig(file, **options)  # type: ignore[arg-type]
        return file.getvalue()
