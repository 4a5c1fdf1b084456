"""The report's figures. Each is a Matplotlib `Figure`, which a notebook shows as it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from bsf_jax.analysis import Dictionary, EncodedCorpus
from bsf_jax.analysis.discovery import Candidate
from bsf_jax.analysis.domains import Labels
from bsf_jax.analysis.manifolds import Manifold
from bsf_jax.report.blocks import code_plane
from bsf_jax.report.drawing import PALETTE, UNLABELLED, draw_path, inert, panels, principal_plane, turned_like, visible


def manifolds_figure(manifolds: Sequence[Manifold]) -> Figure:
    """A row for each: the block's codes, the residual stream's own plane, and that plane's means seen by the block."""
    columns = 3 if all(each.means is not None for each in manifolds) else 1
    figure, axes = panels(columns * len(manifolds), columns)
    for first, manifold in zip(range(0, len(axes), columns), manifolds, strict=True):
        name = ("Block " if len(manifold.blocks) == 1 else "Latents ") + ", ".join(map(str, manifold.blocks))
        if len(manifold.members) < len(manifold.family.members):
            name += f", {len(manifold.members)} of {len(manifold.family.members)} members"
        views = {
            f"{name}: mean codes": manifold.points,
            f"Residual stream: the {manifold.family.name}' plane": manifold.means,
            "Those means, projected onto it": manifold.projected_means,
        }
        reference = manifold.points if manifold.means is None else manifold.means
        for panel, (title, points) in zip(axes[first : first + columns], views.items(), strict=False):
            assert points is not None
            draw_path(
                panel,
                turned_like(principal_plane(points), principal_plane(reference)),
                manifold.captions,
                manifold.family.is_ring,
            )
            panel.set_title(title, size=9, parse_math=False)
    return figure


def candidates_figure(candidates: Sequence[Candidate]) -> Figure:
    figure, axes = panels(len(candidates), 3, 3.6, 3.4)
    for panel, each in zip(axes, candidates, strict=True):
        draw_path(panel, each.points, each.labels, each.shape == "ring", is_joined=False)
        panel.set_title(f"Block {each.blocks[0]}: {each.shape}, score {each.score:.1f}", size=9)
    return figure


def block_figure(encoded: EncodedCorpus, block: int, points: int = 2000) -> Figure:
    """A sample of a block's codes, coloured by direction, with its strongest tokens named."""
    firing, (figure, (panel,)) = encoded.firing(block), panels(1, 1, 5, 4.5)
    plane, chosen = code_plane(firing), np.random.default_rng(0).permutation(len(firing.rows))[:points]
    x, y = plane[chosen].T
    panel.scatter(x, y, c=np.arctan2(y, x), cmap="hsv", vmin=-np.pi, vmax=np.pi, s=6)
    strongest = np.argsort(-firing.norms)[:200]
    places = dict(zip(encoded.labels.at(firing.rows[strongest]), plane[strongest], strict=True))
    for token, place in list(places.items())[:24]:
        panel.annotate(visible(token), place, size=8, parse_math=False)
    panel.set(title=f"Block {block}", xticks=[], yticks=[])
    return figure


def domains_figure(
    clusterings: Mapping[str, Mapping[str, Any]], maps: Mapping[str, tuple[Float[np.ndarray, "G 2"], Labels]]
) -> Figure:
    """A map for each of `maps`, and then enrichment over training."""
    figure, axes = panels(len(maps) + 1, 3, 5, 3.2 + 1.4 * bool(maps))
    names = sorted({label for _, labels in maps.values() for label in labels if label})
    for panel, (title, (places, labels)) in zip(axes, maps.items(), strict=False):
        for name, colour in [(None, UNLABELLED), *((name, PALETTE[i % len(PALETTE)]) for i, name in enumerate(names))]:
            is_member = [label == name for label in labels]
            panel.scatter(
                places[is_member, 0],
                places[is_member, 1],
                s=max(1, min(12, 12000 / len(places))),
                c=colour,
                lw=0,
                label=name and inert(name),
            )
        panel.set_title(title, size=9, parse_math=False)
        panel.axis("off")
    if maps and len(names) <= len(PALETTE):
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False, markerscale=2
        )
    for (name, clustering), colour in zip(clusterings.items(), PALETTE, strict=False):
        axes[-1].plot(*np.reshape(clustering["over_training"], (-1, 2)).T, marker="o", c=colour, label=inert(name))
    axes[-1].axhline(1, c="grey", ls=":", label="chance")
    axes[-1].set_xscale("log" if any(each["over_training"] for each in clusterings.values()) else "linear")
    axes[-1].set(xlabel="Tokens trained on", ylabel="Domain enrichment", ylim=(0, None))
    axes[-1].legend(frameon=False, fontsize=8)
    return figure


def training_figure(lines: Sequence[Mapping[str, float]]) -> Figure:
    """`lines` are those of a run's `metrics.jsonl`."""
    curves = {"FVU": ("fvu", "eval_fvu"), "Dead share": ("dead",), "Learning rate": ("learning_rate",)}
    figure, axes = panels(len(curves), 3, 3.3, 2.5)
    for panel, (title, keys) in zip(axes, curves.items(), strict=True):
        for key, style, colour in zip(keys, ("-", "o"), PALETTE, strict=False):
            points = np.reshape([(line["tokens"], line[key]) for line in lines if key in line], (-1, 2))
            panel.plot(*points.T, style, c=colour, label="held out" if style == "o" else "training")
        panel.set(xlabel="Tokens", ylim=(0, None))
        panel.set_title(title, size=9)
        panel.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def sizes_figure(dictionary: Dictionary, lines: Sequence[Mapping[str, float]]) -> Figure:
    """An adaptive dictionary's sizes, and from its run's `metrics.jsonl`, what each review changed."""
    figure, (sizes, changes, totals) = panels(3, 3, 3.3, 2.5)
    sizes.bar(*np.unique(dictionary.sizes, return_counts=True), color=PALETTE[0])
    sizes.set(xlabel="Dimensions; 0 is a free block", ylabel="Blocks", xticks=range(dictionary.frames.shape[1] + 1))
    reviews = [line for line in lines if "merged" in line]
    for panel, keys in (
        (changes, ("merged", "split", "grown", "shrunk", "born", "freed")),
        (totals, ("dimensions", "blocks")),
    ):
        for key, colour in zip(keys, PALETTE, strict=False):
            panel.plot([line["step"] for line in reviews], [line[key] for line in reviews], c=colour, label=key)
        panel.set(xlabel="Step", yscale="symlog" if panel is changes else "linear", ylim=(0, None))
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.legend(frameon=False, fontsize=7, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def scores_figure(descriptions: Mapping[str, Any]) -> Figure:
    figure, (panel,) = panels(1, 1, 5, 3)
    for (key, label), colour in zip({"score": "descriptions", "shuffled": "shuffled"}.items(), PALETTE, strict=False):
        bounds = np.array([each or [np.nan] * 2 for each in descriptions[key]["decile_intervals"]])
        panel.plot(range(1, 11), np.array(descriptions[key]["by_decile"], float), "o-", c=colour, label=label)
        panel.fill_between(range(1, 11), *bounds.T, color=colour, alpha=0.15, lw=0)
    panel.set(xlabel="Activation decile", ylabel="Balanced accuracy", ylim=(0, 1), xticks=range(1, 11))
    panel.legend(frameon=False, fontsize=8)
    return figure


def probes_figure(task: Mapping[str, Any]) -> Figure:
    """One of a comparison's `tasks`: each probe at the budget, and the curves over budgets."""
    figure, (bars, curves) = panels(2, 2, 5, 3.4)
    names = list(task["auroc"])
    for place, (name, colour) in enumerate(zip(names, PALETTE, strict=False)):
        bars.plot(task["intervals"][name], [place] * 2, c=colour, lw=4, alpha=0.4, solid_capstyle="butt")
        bars.plot(task["auroc"][name], place, "o", c=colour)
        bars.annotate(f"{task['auroc'][name]:.3f}", (1, place), xycoords=("axes fraction", "data"), va="center", size=8)
        if points := [(point["units"], point["auroc"]) for point in task["curves"].get(name, [])]:
            curves.plot(*zip(*points, strict=True), "o-", c=colour, ms=4)
            curves.set_xticks([units for units, _ in points])
        else:
            curves.axhline(task["auroc"][name], c=colour, ls="--", lw=1)
    bars.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    bars.set(xlabel="AUROC", ylim=(len(names) - 0.5, -0.5))
    bars.axvline(0.5, c="grey", ls=":", lw=1)
    curves.set(xlabel="Units", ylabel="AUROC")
    return figure
