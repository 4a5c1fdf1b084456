"""Charts of a run's metrics. Each function draws on one panel, for the report or for a figure of several panels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from bsf_jax.report.drawing import PALETTE, inert

Log = Sequence[Mapping[str, float]]  # the lines of a run's metrics.jsonl


def curves(panel: Axes, log: Log, title: str, names: Mapping[str, str]) -> None:
    """Draws metrics against the tokens trained on. `names` gives the legend's name for each key of the log."""
    for (key, name), colour in zip(names.items(), PALETTE, strict=False):
        points = np.reshape([(line["tokens"], line[key]) for line in log if key in line], (-1, 2))
        if len(points):
            marker = "o" if len(points) < 12 else ""
            panel.plot(*points.T, marker=marker, ms=4, c=colour, label=name, clip_on=False, zorder=3)  # over the axis
    panel.set(xlabel="Tokens trained on", ylabel=title, ylim=(0, None))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(panel.lines) > 1:
        panel.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def sizes(panel: Axes, sizes: Int[np.ndarray, " G"]) -> None:
    """Draws how many blocks have each number of dimensions."""
    panel.bar(*np.unique(sizes, return_counts=True), color=PALETTE[0])
    panel.set(xlabel="Dimensions (0 is an empty block)", ylabel="Blocks")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def use(panel: Axes, shares: np.ndarray) -> None:
    """Draws a histogram of the share of tokens on which each block is active. Dead blocks are not drawn."""
    exponents = np.log10(shares[shares > 0])
    counts, edges = np.histogram(exponents, 30)
    panel.stairs(counts, 10**edges, fill=True, color=PALETTE[0])
    panel.set(xscale="log", xlabel="Share of tokens on which a block is active", ylabel="Blocks")
    panel.set_xlim(min(0.01, 10 ** edges[0] / 2), 1)


def enrichment(panel: Axes, clusterings: Mapping[str, Mapping[str, Any]]) -> None:
    """Draws domain enrichment over training, for each result of `cluster`."""
    for (name, clustering), colour in zip(clusterings.items(), PALETTE, strict=False):
        points = np.reshape(clustering["over_training"], (-1, 2))
        panel.plot(*points.T, marker="o", c=colour, label=inert(name))
    panel.axhline(1, c="grey", ls=":", label="chance")
    if any(clustering["over_training"] for clustering in clusterings.values()):
        panel.set_xscale("log")
    panel.set(xlabel="Tokens trained on", ylabel="Domain enrichment", ylim=(0, None))
    panel.legend(frameon=False, fontsize=8)


def description_scores(panel: Axes, descriptions: Mapping[str, Any]) -> None:
    """Draws how well descriptions predict firing, for each tenth of a block's strength."""
    deciles = range(1, 11)
    for key, label, colour in (("score", "its own description", PALETTE[0]), ("shuffled", "another's", PALETTE[1])):
        intervals = np.array([interval or [np.nan, np.nan] for interval in descriptions[key]["decile_intervals"]])
        panel.plot(deciles, np.array(descriptions[key]["by_decile"], float), "o-", c=colour, label=label)
        panel.fill_between(deciles, *intervals.T, color=colour, alpha=0.15, lw=0)
    panel.set(xlabel="Activation decile", ylabel="Balanced accuracy", ylim=(0, 1), xticks=deciles)
    panel.legend(frameon=False, fontsize=8, title="With 95% intervals", title_fontsize=8)


def probe_curves(panel: Axes, task: Mapping[str, Any]) -> None:
    """Draws each probe's score against the number of units that it reads. `task` is one of two classes."""
    for (name, score), colour in zip(task["auroc"].items(), PALETTE, strict=False):
        if points := task["curves"].get(name):
            units = [point["units"] for point in points]
            panel.plot(units, [point["auroc"] for point in points], "o-", c=colour, ms=4, label=name)
            panel.set_xticks(units)
        else:
            panel.axhline(score, c=colour, ls="--", lw=1, label=name)
    panel.set(xlabel="Blocks, latents or dimensions read", ylabel="AUROC")
    panel.legend(frameon=False, fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
