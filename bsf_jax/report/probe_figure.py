"""The picture of a probe: its best block's codes, coloured by the labels, beside the scores of all probes."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bsf_jax.analysis.probing.results import METRICS, Metric, task_title, tasks_of
from bsf_jax.report.drawing import PALETTE, UNLABELLED, inert, panels

_PATH_POINTS = 10
_CONTROLS = ("token_identity", "position", "shuffled_labels")
_BASELINES = ("sae_latents", "residual_dimensions", "dense")
_LONGEST_NAME = 24


def probe_figure(comparison: Mapping[str, Any]) -> Figure:
    """Draws the held-out examples in the best block, and each probe's score.

    Args:
        comparison: What `compare_probes` returns, or a saved probe's `comparison`.
    """
    picture = comparison["picture"]
    points = np.reshape(picture["points"], (-1, 2))
    labels = np.array(picture["labels"])
    count = 2 if comparison["kind"] == "two_classes" else 3
    figure, axes = panels(count, count, 4.8, 4.0)
    codes = axes[0]
    name, task = list(tasks_of(comparison).items())[-1]  # the picture's
    figure.suptitle(task_title(comparison, name), size=10, parse_math=False)
    _draw_scores(axes[-1], task, METRICS[comparison["kind"]])

    if comparison["kind"] == "number":
        label = comparison.get("label", "label")
        _draw_number(codes, points, labels, label)
        _draw_predictions(axes[1], labels, np.array(picture["predictions"]), label)
    elif comparison["kind"] == "many_classes":
        _draw_classes(codes, points, labels, comparison["classes"], _colours(len(comparison["classes"])))
        _draw_confusion(axes[1], np.array(comparison["confusion"]), comparison["classes"])
    else:
        names = ["no label", comparison["negative"], comparison["positive"]]
        _draw_classes(codes, points, labels, names, [UNLABELLED, PALETTE[0], PALETTE[2]])

    codes.set_title(
        f"Block {picture['block']}, which fires on {picture['active_share']:.0%} of held-out examples", size=9
    )
    codes.set_xlabel("The direction in which the labels differ most", size=9)
    codes.set_ylabel("The next direction", size=9)
    codes.set_aspect("equal", adjustable="datalim")
    return figure


def _draw_number(panel: Axes, points: Float[np.ndarray, "n 2"], values: Float[np.ndarray, " n"], name: str) -> None:
    """Colours the points by their values, and joins the mean points of ten ranges of values."""
    if not len(values):
        return
    low, high = np.quantile(values, [0.01, 0.99])  # so that an outlier does not take the whole scale
    style: dict[str, Any] = {"cmap": "viridis", "vmin": low, "vmax": high}
    dots = panel.scatter(points[:, 0], points[:, 1], c=values, s=10, lw=0, alpha=0.8, **style)
    cuts = np.quantile(values, np.linspace(0, 1, _PATH_POINTS + 1)[1:-1])
    bins = np.searchsorted(cuts, values)
    means = np.array([points[bins == each].mean(0) for each in np.unique(bins)])
    mean_values = [values[bins == each].mean() for each in np.unique(bins)]
    panel.plot(means[:, 0], means[:, 1], c="black", lw=1.2, label="mean codes, in order")
    panel.scatter(means[:, 0], means[:, 1], c=mean_values, s=45, ec="black", zorder=3, **style)
    panel.legend(frameon=False, fontsize=8)
    colour_bar = panel.figure.colorbar(dots, ax=panel)
    colour_bar.set_label(name, size=9, parse_math=False)
    colour_bar.ax.tick_params(labelsize=8)


def _draw_predictions(
    panel: Axes, values: Float[np.ndarray, " n"], predictions: Float[np.ndarray, " n"], name: str
) -> None:
    panel.scatter(values, predictions, c=PALETTE[0], s=8, lw=0, alpha=0.6)
    if len(values):
        ends = [values.min(), values.max()]
        panel.plot(ends, ends, c="grey", ls=":", lw=1)
    panel.set_title("That block alone, read linearly, where it fires", size=9)
    panel.set_xlabel(f"True {name}", size=9, parse_math=False)
    panel.set_ylabel(f"Predicted {name}", size=9, parse_math=False)


def _draw_classes(
    panel: Axes,
    points: Float[np.ndarray, "n 2"],
    labels: Int[np.ndarray, " n"],
    names: Sequence[str],
    colours: Sequence[Any],
) -> None:
    """Colours the points by their classes, and marks each class's mean."""
    panel.scatter(points[:, 0], points[:, 1], color=[colours[label] for label in labels], s=10, lw=0, alpha=0.7)
    present = np.unique(labels)
    has_legend = 0 < len(present) <= len(PALETTE)
    for label in present:
        x, y = points[labels == label].mean(0)
        name = names[label][:_LONGEST_NAME]
        panel.scatter(x, y, color=colours[label], s=55, ec="black", zorder=3, label=inert(name))
        if not has_legend:  # there are too many colours to tell apart
            panel.annotate(name, (x, y), (4, 4), textcoords="offset points", size=7, parse_math=False)
    if has_legend:
        panel.legend(title="Class means", title_fontsize=8, fontsize=8, frameon=False, loc=(1.01, 0))


def _draw_confusion(panel: Axes, counts: Int[np.ndarray, "classes classes"], names: Sequence[str]) -> None:
    image = panel.imshow(counts / counts.sum(1, keepdims=True), cmap="Blues", vmin=0, vmax=1)
    shown = [name[:_LONGEST_NAME] for name in names]
    style: dict[str, Any] = {"size": min(8, 160 / len(names)), "parse_math": False}
    panel.set_xticks(range(len(names)), shown, rotation=45, ha="right", rotation_mode="anchor", **style)
    panel.set_yticks(range(len(names)), shown, **style)
    panel.set_title("What group_lasso predicts, as a share of each class", size=9)
    panel.set_xlabel("Predicted class", size=9)
    panel.set_ylabel("True class", size=9)
    panel.figure.colorbar(image, ax=panel, shrink=0.6).ax.tick_params(labelsize=8)


def _draw_scores(panel: Axes, task: Mapping[str, Any], metric: Metric) -> None:
    """Draws each score where it is, down to an AUROC of 0 or an R^2 of -1. A lower one is an arrow at the edge."""
    scores = task[metric.key]
    reach = 1 - metric.chance
    lowest = metric.chance - reach
    left = np.clip(min(scores.values()) - 0.05 * reach, lowest, metric.chance - 0.25 * reach)
    for place, (name, score) in enumerate(scores.items()):
        colour = PALETTE[0]
        if name in _BASELINES:
            colour = PALETTE[1]
        elif name in _CONTROLS:
            colour = "grey"
        panel.plot(task["intervals"][name], [place, place], c=colour, lw=5, alpha=0.35, solid_capstyle="butt")
        panel.plot(max(score, left), place, "<" if score < left else "o", c=colour, clip_on=False)
        panel.annotate(f"{score:.3f}", (1.02, place), xycoords=("axes fraction", "data"), va="center", size=8)
    panel.axvline(metric.chance, c="grey", ls=":", lw=1)
    panel.set_yticks(range(len(scores)), list(scores))
    panel.set(xlim=(left, 1.01), ylim=(len(scores) - 0.5, -0.5))
    panel.set_xlabel(f"{metric.name} on held-out documents, with a 95% interval", size=9)
    panel.set_title("Blocks (blue), baselines (yellow) and controls (grey)", size=9)


def _colours(count: int) -> Sequence[Any]:
    if count <= len(PALETTE):
        return PALETTE
    return list(matplotlib.colormaps["turbo"](np.linspace(0, 1, count)))
