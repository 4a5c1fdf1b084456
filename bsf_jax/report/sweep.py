"""A sweep's results, as a spreadsheet and as a plot of FVU against sparsity."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from bsf_jax.formats import files

Row = Mapping[str, Any]


def write_table(path: Path, rows: Sequence[Row]) -> None:
    """Writes a CSV file with a line for each run: its name, its settings, and then its results."""
    flat = [{"run": row["run"], **row["settings"], **row} for row in rows]
    columns = ["run", *dict.fromkeys(key for row in rows for key in row["settings"])]
    columns += [column for column in rows[0] if column not in ("run", "settings")]
    with files.replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_as_text(row.get(column)) for column in columns] for row in flat)


def write_plot(path: Path, rows: Sequence[Row]) -> None:
    """Plots each run's FVU against its active latents. Runs that differ only in k are joined by a line."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        label = ", ".join(f"{key}={value}" for key, value in row["settings"].items() if key != "model.k")
        lines.setdefault(label, []).append((row["active_latents"], row["eval_fvu"]))
    figure = Figure(figsize=(6, 4.5))
    axes = figure.subplots()
    markers = itertools.cycle("".join(10 * marker for marker in "os^Dv"))  # a new one each time the colours repeat
    for (label, points), marker in zip(lines.items(), markers, strict=False):
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=label.replace("$", r"\$"))
    ticks = _ticks([row["active_latents"] for row in rows])
    axes.set(xscale="log", xlabel="Active latents for each token (k · b)", ylabel="Held-out FVU")
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    if any(lines):
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, ncols=1 + len(lines) // 25)
    with files.replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=150, bbox_inches="tight")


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
