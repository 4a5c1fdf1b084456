"""Writes the report: one HTML file, which needs no server and no network.

Templates in `assets/` make the tabs that only show results. The Blocks tab is made in the browser, by the JavaScript
modules there, from packed parts. `assets/data.js` lists the parts.
"""

import importlib.resources
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from bsf_jax.analysis import Dictionary, EncodedCorpus, Probe, compare_dictionaries, domains
from bsf_jax.analysis.agreement import CLEAR_MARGIN, Agreement
from bsf_jax.analysis.geometry import Neighbours
from bsf_jax.analysis.probing import meanings
from bsf_jax.analysis.word_index import WordIndex
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.report import catalogue, charts, corpus, drawing, gallery, search
from bsf_jax.report.blocks import BlockPages, Summary
from bsf_jax.report.packing import data_url, pack, rounded
from bsf_jax.report.probe_figure import probe_figure

SIGNATURE = '<meta name="generator" content="bsf_jax">'
_BLOCKS_PER_PART = 32


def write_report(
    path: paths.PathLike,
    encoded: EncodedCorpus,
    baseline: EncodedCorpus | None = None,
    descriptions: Mapping[str, Any] | None = None,
    probe: Probe | None = None,
    compare: Dictionary | None = None,
) -> None:
    """Writes one HTML file in which to explore a dictionary. It holds the encoded text.

    Args:
        path: The file to write. An existing file is replaced only if it is a report.
        encoded: The dictionary's codes.
        baseline: An SAE's codes, whose results are shown for comparison.
        descriptions: What `describe_blocks` returned.
        probe: A probe on the same dictionary, which gets a tab.
        compare: A second dictionary, such as one from another seed. Each block shows how well it comes back there.

    >>> import tempfile
    >>> from bsf_jax.analysis import toy_codes
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_report(f"{folder}/report.html", toy_codes())
    """
    target = paths.to_path(path)
    _check(target, encoded, probe)
    agreement = compare_dictionaries(encoded.dictionary, compare) if compare else None
    paths.make_folder(target.parent)
    grid = patch_grid(encoded.vocabulary)
    if grid:
        encoded = corpus.with_folder_names(encoded)

    labels, labelled_by = _domains(encoded, descriptions)
    neighbours = encoded.neighbours(domains.NEIGHBOURS, np.flatnonzero(encoded.dictionary.sizes))
    manifolds = gallery.Gallery.of(encoded, baseline)
    summaries, block_parts = _block_pages(encoded, neighbours, agreement)
    words = WordIndex(encoded)
    index = {
        **_settings(encoded),
        **catalogue.block_columns(encoded, summaries),
        **catalogue.map_columns(encoded, summaries, neighbours),
        **catalogue.label_columns(labels, descriptions),
        "margins": rounded(agreement.margins, 2) if agreement else None,
        "shapes": manifolds.shapes(),
    }
    parts = {
        "words": pack({"words": words.words, "counts": words.counts.tolist()}),
        **_numbered("hits", map(pack, search.hit_parts(words))),
        **_numbered("corpus", map(pack, corpus.image_parts(encoded) if grid else corpus.text_parts(encoded))),
        **_numbered("blocks", block_parts),
    }
    page = _template().stream(
        encoded=encoded,
        dictionary=encoded.dictionary,
        is_images=bool(grid),
        corpus=corpus.corpus_facts(encoded),
        manifolds=manifolds,
        log=_training_log(encoded),
        clusterings=_clusterings(encoded, labels, baseline),
        labelled_by=labelled_by,
        descriptions=descriptions,
        agreement=agreement and agreement.summary(),
        probe=probe,
        index=pack(index),
        parts=parts,
    )
    with files.replacing(target) as partial:
        page.dump(str(partial), "utf-8")


def _check(target: Path, encoded: EncodedCorpus, probe: Probe | None) -> None:
    if target.exists() and (target.is_dir() or SIGNATURE.encode() not in paths.read_range(target, 0, 1024)):
        raise BsfError(f"{target} is not a report, and would be overwritten. Choose another name.")
    if probe and probe.dictionary.digest != encoded.dictionary.digest:
        raise BsfError("The probe was fitted on another dictionary than the one that wrote these codes.")


def _domains(encoded: EncodedCorpus, descriptions: Mapping[str, Any] | None) -> tuple[domains.Labels, str]:
    """Returns the blocks' domains, and where they are from. The judge's are used if it has labelled more blocks."""
    options = [(domains.document_domains(encoded), "the documents' domain field")]
    if descriptions:
        options.append((domains.judged_domains(encoded, descriptions), f"{descriptions['explainer']} (model-labelled)"))
    return max(options, key=lambda option: sum(map(bool, option[0])))


def _block_pages(
    encoded: EncodedCorpus, neighbours: Neighbours, agreement: Agreement | None
) -> tuple[list[Summary], list[str]]:
    """Returns each block's summary, and the packed parts that hold the blocks' pages."""
    pages = BlockPages(encoded)
    sizes = encoded.dictionary.sizes
    place_in_neighbours = np.cumsum(sizes > 0) - 1  # empty blocks have none
    summaries = []
    parts = []
    part = []
    for block in tqdm(range(encoded.num_blocks), desc="Writing blocks", unit="block", delay=5, leave=False):
        summary, page = pages.page(block)
        if sizes[block]:
            page["neighbours"] = neighbours.blocks[place_in_neighbours[block]].tolist()
            page["overlaps"] = rounded(neighbours.overlaps[place_in_neighbours[block]], 2)
            page["match"] = agreement and catalogue.match_of(agreement, block)
        summaries.append(summary)
        part.append(page)
        if len(part) == _BLOCKS_PER_PART or block == encoded.num_blocks - 1:
            parts.append(pack(part))
            part = []
    return summaries, parts


def _settings(encoded: EncodedCorpus) -> dict[str, Any]:
    """Returns the constants that the JavaScript shares with Python."""
    turns = np.linspace(0, 2 * np.pi, 36, endpoint=False)
    wheel = np.linspace(0, 1, 5)[:, None, None] * np.column_stack([np.cos(turns), np.sin(turns)])
    return {
        "tokenCount": encoded.num_tokens,
        "patchGrid": patch_grid(encoded.vocabulary),
        "blocksPerPart": _BLOCKS_PER_PART,
        "wordsPerPart": search.WORDS_PER_PART,
        "rowsPerPart": corpus.ROWS_PER_PART,
        "tokensBefore": corpus.TOKENS_BEFORE,
        "tokensAfter": corpus.TOKENS_AFTER,
        "palette": drawing.PALETTE,
        "wheel": rounded(255 * drawing.direction_colours(wheel)),  # by distance from the centre, and then by angle
    }


def _numbered(name: str, parts: Iterable[str]) -> dict[str, str]:
    return {f"{name}-{number}": part for number, part in enumerate(parts)}


def _training_log(encoded: EncodedCorpus) -> charts.Log:
    if not encoded.run or not (encoded.run / "metrics.jsonl").exists():
        return []
    whole_lines = files.read_bytes(encoded.run / "metrics.jsonl").split(b"\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def _clusterings(encoded: EncodedCorpus, labels: domains.Labels, baseline: EncodedCorpus | None) -> dict[str, Any]:
    """Returns the domain clustering of the dictionary and of the baseline, where enough blocks have a domain."""
    labelled = {encoded.dictionary.kind: (encoded, labels)}
    if baseline:
        labelled[f"{baseline.dictionary.kind} (baseline)"] = (baseline, domains.document_domains(baseline))
    return {
        name: domains.cluster(codes, its_labels)
        for name, (codes, its_labels) in labelled.items()
        if domains.has_enough(its_labels)
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsf_jax.report", "assets"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["shown"] = _shown
    environment.globals |= {
        "charts": charts,
        "chart_url": _chart_url,
        "figure_url": _figure_url,
        "probe_figure": probe_figure,
        "meanings": meanings,
        "plots": gallery.plots,
        "import_map": _import_map(),
        "LEVEL": gallery.LEVEL,
        "CLEAR_MARGIN": CLEAR_MARGIN,
    }
    return environment.get_template("page.html")


def _shown(value: Any, style: str) -> str:
    return "\N{EN DASH}" if value is None else format(value, style)


def _chart_url(draw: Callable[..., None], *data: Any) -> str:
    """Draws one of `charts`, and returns it as the URL of an SVG file."""
    figure, (panel,) = drawing.panels(1, 1, width=4.2, height=3)
    draw(panel, *data)
    return _figure_url(figure)


def _figure_url(figure: Figure) -> str:
    return data_url(drawing.as_svg(figure), "image/svg+xml")


def _import_map() -> dict[str, Any]:
    """Maps the name of each JavaScript module to its content, so that the modules import each other from one file."""
    assets = importlib.resources.files("bsf_jax.report") / "assets"
    scripts = sorted((file for file in assets.iterdir() if file.name.endswith(".js")), key=lambda file: file.name)
    return {"imports": {file.name: data_url(file.read_bytes(), "text/javascript") for file in scripts}}
