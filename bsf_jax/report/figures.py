"""Figures for notebooks and for `--figure`. Each is a Matplotlib `Figure`, which a notebook shows as it is."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.linalg import orthogonal_procrustes

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.manifolds.discovery import Candidate
from bsf_jax.analysis.manifolds.search import Manifold, principal_axes
from bsf_jax.analysis.measures.domains import Labels
from bsf_jax.report import charts
from bsf_jax.report.drawing import PALETTE, UNLABELLED, direction_colours, frame_points, inert, name_points, panels

_NAMED_TOKENS = 16
_NAME_WIDTH = 44  # the letters of a title that fit above one panel
_GREY = "#80858f"


def manifold_views(manifold: Manifold) -> dict[str, Float[np.ndarray, "m 2"]]:
    """Returns the members' places in each view of a manifold, by the view's title.

    The first view is the block's codes. The other two need raw activations.
    """
    name = units_name(manifold.blocks)
    shown = len(manifold.members)
    in_family = len(manifold.family.members)
    some_members = f" ({shown} of {in_family} members)" if shown < in_family else ""
    views = {
        f"{name}{some_members}: mean codes": manifold.points,
        "The model's own mean activations": manifold.means,
        f"The model's means, projected onto {name.lower()}": manifold.projected_means,
    }
    planes = {title: _principal_plane(points) for title, points in views.items() if points is not None}
    reference = _principal_plane(manifold.points if manifold.means is None else manifold.means)
    # Each view is turned or mirrored to lie as the model's does, so that they are easy to compare.
    return {title: plane @ orthogonal_procrustes(plane, reference)[0] for title, plane in planes.items()}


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
    figure, axes = panels(columns * len(manifolds), 3, height=3.9)
    for row, (manifold, source) in enumerate(zip(manifolds, sources or [""] * len(manifolds), strict=True)):
        row_panels = axes[row * columns : (row + 1) * columns]
        verdict = "found" if manifold.is_found else "not found"
        heading = f"{manifold.family.name}: {verdict}, p = {manifold.p_value:.2g}"
        for panel, (view, points) in zip(row_panels, manifold_views(manifold).items(), strict=False):
            _draw_words(panel, points, manifold.captions, manifold.family.is_ring, source, heading, view)
            if manifold.is_found:
                path = np.vstack([points, points[0]]) if manifold.family.is_ring else points
                panel.plot(*path.T, c="#b9bec9", lw=1, zorder=0)
            else:
                for artist in (panel.title, *panel.texts, *panel.collections):
                    artist.set(color=_GREY)
    return figure


def candidates_figure(candidates: Sequence[Candidate], sources: Sequence[str] = ()) -> Figure:
    """Draws the words of each new manifold.

    Args:
        candidates: What `discover_manifolds` returned, or some of it.
        sources: For each candidate, the name of the codes that it is from.
    """
    figure, axes = panels(len(candidates), 3, 3.6, 3.6)
    for panel, candidate, source in zip(axes, candidates, sources or [""] * len(candidates), strict=True):
        heading = f"{units_name(candidate.blocks)}: {candidate.shape}"
        evidence = f"score {candidate.score:.1f}, p = {candidate.p_value:.2g}"
        _draw_words(panel, candidate.points, candidate.labels, candidate.shape == "ring", source, heading, evidence)
    return figure


def block_figure(encoded: EncodedCorpus, block: int, points: int = 2000) -> Figure:
    """Draws the directions of a block's codes, and names its main tokens. Hue is direction, and size is strength.

    A token is named at its strongest use, since the mean of its uses may lie where none of them does.

    Args:
        encoded: The codes.
        block: The block's id.
        points: How many of its codes to draw, at most. Strong codes are likelier to be drawn.

    >>> from bsf_jax.analysis import toy_codes
    >>> "March" in [text.get_text() for text in block_figure(toy_codes(), 0).axes[0].texts]
    True
    """
    firing = encoded.firing(block)
    figure, (panel,) = panels(1, 1, 4.2, 4.2)
    panel.set(title=f"Block {block}", xlabel="Axis 1", ylabel="Axis 2")
    if not firing.norms.any():
        return figure
    rng = np.random.default_rng(0)
    strengths = firing.norms.astype(float) / firing.norms.max()
    drawn = np.argsort(rng.exponential(size=len(strengths)) / (strengths**2 + 1e-30))[:points]
    if encoded.dictionary.sizes[block] == 1:  # its codes have no direction to show
        plane = np.column_stack([firing.norms, rng.random(len(strengths))])
        colours = np.full(len(drawn), PALETTE[0])
        panel.set(xlabel="Strength", xlim=(0, 1.1 * firing.norms.max()), ylabel="", ylim=(-0.1, 1.1), yticks=[])
    else:
        axes = BlockAxes.of(firing)
        plane = axes.plane(firing.coordinates)
        colours = direction_colours(plane[drawn] / max(axes.spreads[0], 1e-30))
        frame_points(panel, plane[drawn], margin=0.06)
    panel.scatter(plane[drawn, 0], plane[drawn, 1], c=colours, s=2 + 20 * strengths[drawn] ** 2, lw=0)

    tokens = [token.strip() or token for token in encoded.labels.at(firing.rows)]  # " May" and "May" share a name
    words, word_of_use = np.unique(tokens, return_inverse=True)
    named = main_tokens(word_of_use, firing.norms, _NAMED_TOKENS).ids
    strongest_uses = [np.argmax(strengths * (word_of_use == word)) for word in named]
    name_points(panel, plane[strongest_uses], words[named].tolist(), side=255)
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


def units_name(blocks: Sequence[int]) -> str:
    """Returns the name of a block, or of several latents that are taken together."""
    return ("Block " if len(blocks) == 1 else "Latents ") + ", ".join(map(str, blocks))


def _principal_plane(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m 2"]:
    """Returns centred points on the two axes along which they spread most."""
    projected = (points - points.mean(0)) @ principal_axes(points)[:2].T
    return np.pad(projected, ((0, 0), (0, 1)))[:, :2]  # points of one dimension get a second, of zeros


def _draw_words(
    panel: Axes, points: Float[np.ndarray, "m 2"], words: Sequence[str], is_ring: bool, *title: str
) -> None:
    """Draws a named point for each word, coloured by its order. The title's empty lines are dropped."""
    colour_map = matplotlib.colormaps["hsv" if is_ring else "viridis"]
    colours = colour_map(np.linspace(0, 1, len(points), endpoint=not is_ring))
    panel.scatter(points[:, 0], points[:, 1], c=colours, s=36, ec="white")
    frame_points(panel, points, margin=0.18)
    name_points(panel, points, words, side=210)
    lines = [piece for line in title for piece in textwrap.wrap(line, _NAME_WIDTH)]
    panel.set_title("\n".join(lines), size=9, parse_math=False)


def _draw_map(panel: Axes, places: Float[np.ndarray, "G 2"], labels: Labels, domains: Sequence[str]) -> None:
    size = np.clip(12000 / len(places), 1, 12)
    for domain, colour in [(None, UNLABELLED), *zip(domains, itertools.cycle(PALETTE))]:
        x, y = places[[label == domain for label in labels]].T
        panel.scatter(x, y, s=size, c=colour, lw=0, label=domain and inert(domain))
    panel.axis("off")
