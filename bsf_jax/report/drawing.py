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

from bsf_jax.analysis.manifolds.search import principal_axes

PALETTE = (
    *("#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0", "#ff8ab7", "#9c6b4e", "#97bbf5", "#1b8a80"),
    *("#b8c236", "#c8385f", "#6a5fb8"),
)
UNLABELLED = "#d3d6dc"
_PLOT_SIDE = 155  # of the square that points fill, in typographic points, for a panel of the usual size
_LETTER_WIDTH = 4.6
_LINE_HEIGHT = 8


class _NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    """Returns the content of a PNG file."""
    return _saved(figure, format="png", dpi=140)


def as_svg(figure: Figure) -> bytes:
    """Returns the content of an SVG file, which is the same on every run."""
    with matplotlib.rc_context({"svg.hashsalt": "bsf"}):
        return _saved(figure, format="svg", metadata={"Date": None})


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

    All the colours are about equally bright, so that none looks stronger than another.
    """
    inside_unit_circle = plane / np.maximum(np.linalg.norm(plane, axis=-1, keepdims=True), 1)
    rgb_of_chroma = np.array([[0.956, -0.272, -1.106], [0.619, -0.647, 1.703]])  # the I and Q axes of YIQ
    return (0.6 + 0.3 * inside_unit_circle @ rgb_of_chroma).clip(0, 1)


def draw_path(
    panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str], is_ring: bool, is_joined: bool = True
) -> None:
    """Draws named points, coloured by their order, at one scale on both axes."""
    if is_joined:
        path = np.vstack([points, points[0]]) if is_ring else points
        panel.plot(*path.T, c="#b9bec9", lw=1, zorder=0)
    colour_map = matplotlib.colormaps["hsv" if is_ring else "viridis"]
    colours = colour_map(np.linspace(0, 1, len(points), endpoint=not is_ring))
    panel.scatter(points[:, 0], points[:, 1], c=colours, s=36, ec="white")
    _name_points(panel, points, labels)
    x, y = _middle(points)
    reach = 0.68 * (np.ptp(points, axis=0).max() or 1)
    panel.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal", xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color="#e3e5ea")


def principal_plane(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m 2"]:
    """Returns centred points on the two axes along which they spread most."""
    projected = (points - points.mean(0)) @ principal_axes(points)[:2].T
    return np.pad(projected, ((0, 0), (0, 1)))[:, :2]  # points of one dimension get a second, of zeros


def turned_like(points: Float[np.ndarray, "m 2"], other: Float[np.ndarray, "m 2"]) -> Float[np.ndarray, "m 2"]:
    """Turns or mirrors points to lie as `other` does, so that two panels are easy to compare. No distance changes."""
    left, _, right = np.linalg.svd(points.T @ other)
    return points @ left @ right


def visible(token: str) -> str:
    """Returns a token as a label. White space and control characters are spelled out."""
    stripped = token.strip()
    return stripped if stripped and stripped.isprintable() else repr(token)


def inert(text: str) -> str:
    """Escapes a user's text. A legend would read dollar signs as mathematics, and skip a label that starts with _."""
    return " " + text.replace("$", r"\$")


def _saved(figure: Figure, **options: object) -> bytes:
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:  # tokens may be in scripts that the font lacks
        figure.savefig(file, **options)  # type: ignore[arg-type]
        return file.getvalue()


def _middle(points: Float[np.ndarray, "m 2"]) -> Float[np.ndarray, " 2"]:
    return (points.min(0) + points.max(0)) / 2


def _name_points(panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str]) -> None:
    """Puts each label in the nearest free place around its point. Lengths are in typographic points."""
    places = (points - _middle(points)) * _PLOT_SIDE / max(np.ptp(points, axis=0).max(), 1e-30)
    steps = np.array([(x, y) for x in range(-48, 49, 8) for y in range(-54, 55, 9) if y or abs(x) > 8])
    steps = steps[np.argsort(np.hypot(*steps.T) - 0.01 * steps[:, 1])]  # nearest first, and above before below
    taken = [(*place, 1.0) for place in places]  # the centre and the half width of each thing drawn
    for label, point, place in zip(map(visible, labels), points, places, strict=True):
        half_width = _LETTER_WIDTH * len(label) / 2 + 1
        boxes = np.array(taken)
        spots = place + steps
        gaps = np.abs(spots[:, None] - boxes[:, :2])
        collides = ((gaps[..., 0] < half_width + boxes[:, 2]) & (gaps[..., 1] < _LINE_HEIGHT)).any(1)
        is_outside = (np.abs(spots) + np.array([half_width, _LINE_HEIGHT / 2]) > 0.66 * _PLOT_SIDE).any(1)
        step = steps[(collides | is_outside).argmin()]
        taken.append((*(place + step), half_width))
        leader = {"arrowstyle": "-", "color": "#c9cdd6", "lw": 0.5, "shrinkA": 0} if np.hypot(*step) > 20 else None
        text = panel.annotate(label, point, tuple(step), textcoords="offset points", arrowprops=leader)
        text.set(ha="center", va="center", size=7.5, parse_math=False, in_layout=False)
