"""A sweep's results, as a spreadsheet and as a plot of FVU against sparsity."""

import csv
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from bsf_jax.formats import files
from bsf_jax.report import drawing

Row = Mapping[str, Any]
_TITLE_CHARACTERS = 36  # on one line above a panel
_COLOURS = 10  # in Matplotlib's cycle
_MARKERS = "os^Dv"  # a new one each time the colours repeat


def write_table(path: Path, rows: Sequence[Row]) -> None:
    """Writes a CSV file with a line for each run: its name, its settings, and then its results."""
    flat = [{"run": row["run"], **row["settings"], **row} for row in rows]
    columns = ["run", *dict.fromkeys(key for row in rows for key in row["settings"])]
    columns += [column for column in rows[0] if column not in ("run", "settings", "site")]
    with files.replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_as_text(row.get(column)) for column in columns] for row in flat)


@matplotlib.rc_context({"text.parse_math": False})  # a path with $ in it is no formula
def write_plot(path: Path, rows: Sequence[Row]) -> None:
    """Plots FVU against active latents, with a panel for each site. Runs that differ only in k are joined by a line.

    In a sweep over layers with one k, the layer takes the place of k.
    """
    is_by_layer = "data.layer" in rows[0]["site"] and len({row["settings"].get("model.k") for row in rows}) == 1
    along_x = "data.layer" if is_by_layer else "model.k"
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}  # the points of each line, by the panel's title
    for row in rows:
        title = _label(row["site"], without=[along_x])
        line = _label(row["settings"], without=[along_x, *row["site"]])
        x = row["site"]["data.layer"] if is_by_layer else row["active_latents"]
        panels.setdefault(title, {}).setdefault(line, []).append((x, row["eval_fvu"]))
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))

    columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    width, height = (6, 4.5) if len(panels) == 1 else (3.6, 3)
    figure, all_axes = drawing.panels(len(panels), columns, width, height)
    handles = {}
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for label, points in lines.items():
            index = labels.index(label)
            style = f"C{index % _COLOURS}{_MARKERS[index // _COLOURS % len(_MARKERS)]}-"
            (handles[label],) = axes.plot(*zip(*sorted(points), strict=True), style)
        axes.set_title(textwrap.fill(title, _TITLE_CHARACTERS), fontsize="medium")
        _label_axes(axes, rows, is_by_layer)
    if any(labels):
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(labels) // 25}
        figure.legend(handles.values(), handles.keys(), frameon=False, **place)
    with files.replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=150, bbox_inches="tight")


def _label(settings: Mapping[str, Any], without: Sequence[str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items() if key not in without)


def _label_axes(axes: Axes, rows: Sequence[Row], is_by_layer: bool) -> None:
    axes.set_ylabel("Held-out FVU")
    axes.grid(alpha=0.3)
    if is_by_layer:
        axes.set_xlabel("Layer")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    else:
        ticks = _ticks([row["active_latents"] for row in rows])
        axes.set(xscale="log", xlabel="Active latents for each token (k · b)")
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())


def _ticks(latents: Sequence[float]) -> list[int]:
    """Returns a tick at each count, less those so close to the one before that their labels would overlap."""
    ticks: list[int] = []
    for count in sorted(max(1, round(count)) for count in latents):
        if not ticks or count > 1.15 * ticks[-1]:
            ticks.append(count)
    return ticks


def _as_text(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
