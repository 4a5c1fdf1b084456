"""What the figures are drawn with: panels, colours, and named points."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bsf_jax.analysis.manifolds import principal_axes

PALETTE = (
    *("#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#6cc5b0", "#ff8ab7", "#9c6b4e", "#97bbf5", "#1b6a63"),
    *("#b8c236", "#b0284d", "#38316e"),
)
UNLABELLED = "#d3d6dc"
_DRAWN_POINTS = 155


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:  # tokens may be in scripts that the font lacks
        figure.savefig(file, format="png", dpi=140)
        return file.getvalue()


def panels(count: int, columns: int, width: float = 3.3, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = _Shown(figsize=(columns * width, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.tick_params(labelsize=8)
    return figure, axes


def draw_path(
    panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str], is_ring: bool, is_joined: bool = True
) -> None:
    places = np.linspace(0, 1, len(points), endpoint=not is_ring)
    if is_joined:
        panel.plot(*np.vstack([points, points[: int(is_ring)]]).T, c="#b9bec9", lw=1, zorder=0)
    panel.scatter(
        points[:, 0], points[:, 1], c=matplotlib.colormaps["hsv" if is_ring else "viridis"](places), s=36, ec="white"
    )
    _name_points(panel, points, labels)
    (x, y), reach = (points.min(0) + points.max(0)) / 2, 0.68 * (np.ptp(points, axis=0).max() or 1)
    panel.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal", xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color="#e3e5ea")


def _name_points(panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str]) -> None:
    """Each name takes the nearest free place around its point. Lengths are in points, for a panel of the usual size."""
    places = (points - (points.min(0) + points.max(0)) / 2) * _DRAWN_POINTS / max(np.ptp(points, axis=0).max(), 1e-30)
    steps = np.array([(x, y) for x in range(-48, 49, 8) for y in range(-54, 55, 9) if y or abs(x) > 8])
    steps, taken = steps[np.argsort(np.hypot(*steps.T) - 0.01 * steps[:, 1])], [(*place, 1.0) for place in places]
    for label, point, place in zip(map(visible, labels), points, places, strict=True):
        half, boxes, spots = 2.3 * len(label) + 1, np.array(taken), place + steps
        gaps = np.abs(spots[:, None] - boxes[:, :2])
        is_bad = ((gaps[..., 0] < half + boxes[:, 2]) & (gaps[..., 1] < 8)).any(1)
        step = steps[(is_bad | (np.abs(spots) > 0.66 * _DRAWN_POINTS - np.array([half, 4])).any(1)).argmin()]
        taken.append((*(place + step), half))
        leader = {"arrowstyle": "-", "color": "#c9cdd6", "lw": 0.5, "shrinkA": 0} if np.hypot(*step) > 20 else None
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 7.5, "parse_math": False, "in_layout": False}
        panel.annotate(label, point, tuple(step), textcoords="offset points", arrowprops=leader, **style)


def principal_plane(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m 2"]:
    return np.pad((points - points.mean(0)) @ principal_axes(points)[:2].T, ((0, 0), (0, 1)))[:, :2]


def turned_like(points: Float[np.ndarray, "m 2"], other: Float[np.ndarray, "m 2"]) -> Float[np.ndarray, "m 2"]:
    """Turns or mirrors them, which changes no distance, so that panels compare at a glance."""
    left, _, right = np.linalg.svd(points.T @ other)
    return points @ left @ right


def visible(token: str) -> str:
    return token.strip() if token.strip().isprintable() and token.strip() else repr(token)


def inert(text: str) -> str:
    """A legend would read dollar signs as mathematics, and skip a label that opens with an underscore."""
    return " " + text.replace("$", r"\$")
