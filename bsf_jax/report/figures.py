"""Figures for notebooks and for `--figure`. Each is a Matplotlib `Figure`, which a notebook shows as it is."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.manifolds.discovery import Candidate
from bsf_jax.analysis.manifolds.search import Manifold
from bsf_jax.analysis.measures.domains import Labels
from bsf_jax.report import charts
from bsf_jax.report.drawing import (
    PALETTE,
    UNLABELLED,
    direction_colours,
    draw_path,
    inert,
    panels,
    principal_plane,
    turned_like,
    visible,
)

_NAMED_TOKENS = 24
_NAME_WIDTH = 44  # the letters of a title that fit above one panel
_GREY = "#80858f"


def manifold_views(manifold: Manifold) -> dict[str, Float[np.ndarray, "m 2"]]:
    """Returns the members' places in each view of a manifold, by the view's title.

    The first view is the block's codes. The other two need raw activations.
    """
    name = _units_name(manifold.blocks)
    if len(manifold.members) < len(manifold.family.members):
        name += f" ({len(manifold.members)} of {len(manifold.family.members)} members)"
    views = {
        f"{name}: mean codes": manifold.points,
        "The model's own mean activations": manifold.means,
        f"The model's means, projected onto {_units_name(manifold.blocks).lower()}": manifold.projected_means,
    }
    reference = principal_plane(manifold.points if manifold.means is None else manifold.means)
    return {
        title: turned_like(principal_plane(points), reference) for title, points in views.items() if points is not None
    }


def manifolds_figure(manifolds: Sequence[Manifold], sources: Sequence[str] = ()) -> Figure:
    """Draws a row for each manifold: the block's codes, the model's own activations, and those seen by the block.

    A block whose order fails the control is marked as not found, and its points are grey and not joined.

    Args:
        manifolds: What `find_manifold` returned.
        sources: For each manifold, the name of the codes that it is from.

    >>> from bsf_jax.analysis import FAMILIES, find_manifold, toy_codes
    >>> figure = manifolds_figure([find_manifold(toy_codes(), FAMILIES["months"])])
    >>> print(figure.axes[0].get_title())
    months: found, p = 0.0002
    Block 0: mean codes
    """
    columns = 3 if all(manifold.means is not None for manifold in manifolds) else 1
    figure, axes = panels(columns * len(manifolds), 3, height=3.6)
    for row, (manifold, source) in enumerate(zip(manifolds, sources or [""] * len(manifolds), strict=True)):
        row_panels = axes[row * columns : (row + 1) * columns]
        verdict = "found" if manifold.is_found else "not found"
        heading = f"{manifold.family.name}: {verdict}, p = {manifold.p_value:.2g}"
        for panel, (view, points) in zip(row_panels, manifold_views(manifold).items(), strict=False):
            draw_path(panel, points, manifold.captions, manifold.family.is_ring, is_joined=manifold.is_found)
            _set_title(panel, source, heading, view)
            if not manifold.is_found:
                _grey_out(panel)
    return figure


def candidates_figure(candidates: Sequence[Candidate], sources: Sequence[str] = ()) -> Figure:
    """Draws the words of each new manifold.

    Args:
        candidates: What `discover_manifolds` returned, or some of it.
        sources: For each candidate, the name of the codes that it is from.
    """
    figure, axes = panels(len(candidates), 3, 3.6, 3.6)
    for panel, candidate, source in zip(axes, candidates, sources or [""] * len(candidates), strict=True):
        draw_path(panel, candidate.points, candidate.labels, candidate.shape == "ring", is_joined=False)
        evidence = f"score {candidate.score:.1f}, p = {candidate.p_value:.2g}"
        _set_title(panel, source, f"{_units_name(candidate.blocks)}: {candidate.shape}", evidence)
    return figure


def block_figure(encoded: EncodedCorpus, block: int, points: int = 2000) -> Figure:
    """Draws the directions of a block's codes, and names its strongest tokens. Hue is direction, and size is strength.

    Args:
        encoded: The codes.
        block: The block's id.
        points: How many of its codes to draw, at most. They are a random sample.

    >>> from bsf_jax.analysis import toy_codes
    >>> "March" in [text.get_text() for text in block_figure(toy_codes(), 0).axes[0].texts]
    True
    """
    firing = encoded.firing(block)
    figure, (panel,) = panels(1, 1, 5, 4.5)
    panel.set(title=f"Block {block}", xlabel="Axis 1", ylabel="Axis 2")
    if not len(firing.rows):
        return figure
    axes = BlockAxes.of(firing)
    plane = axes.plane(firing.coordinates)
    strengths = firing.norms / max(firing.norms.max(), 1e-30)
    if encoded.dictionary.sizes[block] == 1:  # its codes have no direction to show
        plane = np.column_stack([firing.norms, np.random.default_rng(0).random(len(plane))])
        panel.set(xlabel="Strength", ylabel="", yticks=[])
        colours = np.full(len(plane), PALETTE[0])
    else:
        panel.set_aspect("equal", "datalim")
        colours = direction_colours(plane / max(axes.spreads[0], 1e-30))
    drawn = np.random.default_rng(0).permutation(len(plane))[:points]
    panel.scatter(plane[drawn, 0], plane[drawn, 1], c=colours[drawn], s=2 + 20 * strengths[drawn] ** 2, lw=0)

    strongest = np.argsort(-strengths)[:200]
    places = dict(zip(encoded.labels.at(firing.rows[strongest]), plane[strongest], strict=True))
    for token, place in itertools.islice(places.items(), _NAMED_TOKENS):
        panel.annotate(visible(token), place, size=8, parse_math=False)
    return figure


def domains_figure(
    clusterings: Mapping[str, Mapping[str, Any]], maps: Mapping[str, tuple[Float[np.ndarray, "G 2"], Labels]]
) -> Figure:
    """Draws maps of blocks, coloured by domain, and then domain enrichment over training.

    Args:
        clusterings: What `cluster` returned for each dictionary, by the name to show.
        maps: What `map_blocks` returned and the blocks' domains, by the title to show. It may be empty.
    """
    figure, axes = panels(len(maps) + 1, 3, 5, 4.6 if maps else 3.2)
    domains = sorted({label for _, labels in maps.values() for label in labels if label})
    for panel, (title, (places, labels)) in zip(axes, maps.items(), strict=False):
        _draw_map(panel, places, labels, domains)
        panel.set_title(title, size=9, parse_math=False)
    if maps and len(domains) <= len(PALETTE):
        handles, names = axes[0].get_legend_handles_labels()
        figure.legend(handles, names, loc="outside lower center", ncols=7, frameon=False, markerscale=2)
    charts.enrichment(axes[-1], clusterings)
    return figure


def scores_figure(descriptions: Mapping[str, Any]) -> Figure:
    """Draws how well descriptions predict firing, beside shuffled descriptions.

    Args:
        descriptions: What `describe_blocks` returned.
    """
    figure, (panel,) = panels(1, 1, 5, 3)
    charts.description_scores(panel, descriptions)
    return figure


def probes_figure(task: Mapping[str, Any]) -> Figure:
    """Draws each probe's score, and how it grows with the number of units.

    Args:
        task: One of the `tasks` that `compare_probes` returned.
    """
    figure, (scores, curves) = panels(2, 2, 5, 3.4)
    charts.probe_scores(scores, task)
    charts.probe_curves(curves, task)
    return figure


def _units_name(blocks: Sequence[int]) -> str:
    return ("Block " if len(blocks) == 1 else "Latents ") + ", ".join(map(str, blocks))


def _set_title(panel: Axes, *lines: str) -> None:
    """Gives a panel a title of several lines. Long ones are wrapped, and empty ones are dropped."""
    wrapped = [piece for line in lines for piece in textwrap.wrap(line, _NAME_WIDTH)]
    panel.set_title("\n".join(wrapped), size=9, parse_math=False)


def _grey_out(panel: Axes) -> None:
    for points in panel.collections:
        points.set_facecolor(_GREY)
    for text in (panel.title, *panel.texts):
        text.set_color(_GREY)


def _draw_map(panel: Axes, places: Float[np.ndarray, "G 2"], labels: Labels, domains: Sequence[str]) -> None:
    size = np.clip(12000 / len(places), 1, 12)
    for domain, colour in [(None, UNLABELLED), *zip(domains, itertools.cycle(PALETTE))]:
        x, y = places[[label == domain for label in labels]].T
        panel.scatter(x, y, s=size, c=colour, lw=0, label=domain and inert(domain))
    panel.axis("off")
