"""The report's figures. Each is a Matplotlib `Figure`, which a notebook shows as it is."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bsf_jax.analysis import Dictionary, Encoded
from bsf_jax.analysis.discovery import Candidate
from bsf_jax.analysis.domains import Labels
from bsf_jax.analysis.manifolds import Manifold, principal_axes
from bsf_jax.report.blocks import code_plane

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


def manifolds_figure(manifolds: Sequence[Manifold]) -> Figure:
    """A row for each: the block's codes, the residual stream's own plane, and that plane's means seen by the block."""
    columns = 3 if all(each.means is not None for each in manifolds) else 1
    figure, axes = panels(columns * len(manifolds), columns)
    for first, manifold in zip(range(0, len(axes), columns), manifolds, strict=True):
        name = ("Block " if len(manifold.blocks) == 1 else "Latents ") + ", ".join(map(str, manifold.blocks))
        views = {
            f"{name}: mean codes": manifold.points,
            f"Residual stream: the {manifold.family.name}' plane": manifold.means,
            "Those means, projected onto it": manifold.projected_means,
        }
        reference = manifold.points if manifold.means is None else manifold.means
        for panel, (title, points) in zip(axes[first : first + columns], views.items(), strict=False):
            assert points is not None
            _draw_path(panel, _turned_like(_plane(points), _plane(reference)), manifold.labels, manifold.family.is_ring)
            panel.set_title(title, size=9, parse_math=False)
    return figure


def candidates_figure(candidates: Sequence[Candidate]) -> Figure:
    figure, axes = panels(len(candidates), 3, 3.6, 3.4)
    for panel, each in zip(axes, candidates, strict=True):
        _draw_path(panel, each.points, each.labels, each.shape == "ring", is_joined=False)
        panel.set_title(f"Block {each.blocks[0]}: {each.shape}, score {each.score:.1f}", size=9)
    return figure


def block_figure(encoded: Encoded, block: int, points: int = 2000) -> Figure:
    """A sample of a block's codes, coloured by direction, with its strongest tokens named."""
    firing, (figure, (panel,)) = encoded.firing(block), panels(1, 1, 5, 4.5)
    plane, chosen = code_plane(firing), np.random.default_rng(0).permutation(len(firing.rows))[:points]
    x, y = plane[chosen].T
    panel.scatter(x, y, c=np.arctan2(y, x), cmap="hsv", vmin=-np.pi, vmax=np.pi, s=6)
    strongest = np.argsort(-firing.norms)[:200]
    for token, place in list(dict(zip(encoded.tokens(firing.rows[strongest]), plane[strongest], strict=True)).items())[
        :24
    ]:
        panel.annotate(_visible(token), place, size=8, parse_math=False)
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
                label=name and _inert(name),
            )
        panel.set_title(title, size=9, parse_math=False)
        panel.axis("off")
    if maps and len(names) <= len(PALETTE):
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False, markerscale=2
        )
    for (name, clustering), colour in zip(clusterings.items(), PALETTE, strict=False):
        axes[-1].plot(*np.reshape(clustering["over_training"], (-1, 2)).T, marker="o", c=colour, label=_inert(name))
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
        panel.legend(frameon=False, fontsize=7, ncols=2)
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


def _draw_path(
    panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str], is_ring: bool, is_joined: bool = True
) -> None:
    places = np.linspace(0, 1, len(points), endpoint=not is_ring)
    if is_joined:
        panel.plot(*np.vstack([points, points[: int(is_ring)]]).T, c="#b9bec9", lw=1, zorder=0)
    panel.scatter(
        points[:, 0], points[:, 1], c=matplotlib.colormaps["hsv" if is_ring else "viridis"](places), s=36, ec="white"
    )
    _name_points(panel, points, labels)
    panel.margins(0.18)
    panel.set_aspect("equal", "datalim")
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color="#e3e5ea")


def _name_points(panel: Axes, points: Float[np.ndarray, "m 2"], labels: Sequence[str]) -> None:
    """Each name takes the nearest free place around its point. Lengths are in points, for a panel of the usual size."""
    places = (points - (points.min(0) + points.max(0)) / 2) * _DRAWN_POINTS / max(np.ptp(points, axis=0).max(), 1e-30)
    steps = np.array([(x, y) for x in range(-48, 49, 8) for y in range(-54, 55, 9) if y or abs(x) > 8])
    steps, taken = steps[np.argsort(np.hypot(*steps.T) - 0.01 * steps[:, 1])], [(*place, 1.0) for place in places]
    for label, point, place in zip(map(_visible, labels), points, places, strict=True):
        half, boxes, spots = 2.3 * len(label) + 1, np.array(taken), place + steps
        gaps = np.abs(spots[:, None] - boxes[:, :2])
        is_bad = ((gaps[..., 0] < half + boxes[:, 2]) & (gaps[..., 1] < 8)).any(1)
        step = steps[(is_bad | (np.abs(spots) > 0.66 * _DRAWN_POINTS - np.array([half, 4])).any(1)).argmin()]
        taken.append((*(place + step), half))
        leader = {"arrowstyle": "-", "color": "#c9cdd6", "lw": 0.5, "shrinkA": 0} if np.hypot(*step) > 20 else None
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 7.5, "parse_math": False, "in_layout": False}
        panel.annotate(label, point, tuple(step), textcoords="offset points", arrowprops=leader, **style)


def _plane(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m 2"]:
    return np.pad((points - points.mean(0)) @ principal_axes(points)[:2].T, ((0, 0), (0, 1)))[:, :2]


def _turned_like(points: Float[np.ndarray, "m 2"], other: Float[np.ndarray, "m 2"]) -> Float[np.ndarray, "m 2"]:
    """Turns or mirrors them, which changes no distance, so that panels compare at a glance."""
    left, _, right = np.linalg.svd(points.T @ other)
    return points @ left @ right


def _visible(token: str) -> str:
    return token.strip() if token.strip().isprintable() and token.strip() else repr(token)


def _inert(text: str) -> str:
    """A legend would read dollar signs as mathematics, and skip a label that opens with an underscore."""
    return " " + text.replace("$", r"\$")
