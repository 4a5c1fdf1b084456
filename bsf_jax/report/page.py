"""Writes the report: one HTML file, which needs no server and no network.

Templates in `assets/` make the tabs that only show results. The Blocks tab is made in the browser, by the JavaScript
modules there, from packed parts. `assets/data.js` lists the parts.
"""

import importlib.resources
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from bsf_jax.analysis import Dictionary, EncodedCorpus, Probe, compare_dictionaries, map_blocks
from bsf_jax.analysis.blocks.word_index import WordIndex
from bsf_jax.analysis.manifolds.search import LEVEL
from bsf_jax.analysis.measures.agreement import CLEAR_MARGIN
from bsf_jax.analysis.measures.domains import NEIGHBOURS
from bsf_jax.analysis.probing import results as probe_results
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.report import blocks, charts, columns, corpus, drawing, gallery, quotes
from bsf_jax.report.catalogue import catalogue
from bsf_jax.report.domains import Descriptions, labellings
from bsf_jax.report.packing import data_url, pack, rounded
from bsf_jax.report.probe_figure import probe_figure

SIGNATURE = '<meta name="generator" content="bsf_jax">'
_PLACES = {"residual": "layer", "mlp": "MLP output of layer", "attention": "attention output of layer"}
_ANGLES = np.linspace(0, 2 * np.pi, 36, endpoint=False)
_WHEEL = np.linspace(0, 1, 5)[:, None, None] * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
# The constants that the JavaScript shares with Python.
_SETTINGS = {
    "blocksPerPart": blocks.BLOCKS_PER_PART,
    "wordsPerPart": corpus.WORDS_PER_PART,
    "placesPerPart": corpus.PLACES_PER_PART,
    "tokensBefore": quotes.TOKENS_BEFORE,
    "tokensAfter": quotes.TOKENS_AFTER,
    "palette": drawing.PALETTE,
    "wheel": rounded(255 * drawing.direction_colours(_WHEEL)),  # by distance from the centre, and then by angle
}


def write_report(
    path: paths.PathLike,
    encoded: EncodedCorpus,
    baseline: EncodedCorpus | None = None,
    descriptions: Descriptions | None = None,
    probe: Probe | None = None,
    compare: Dictionary | None = None,
    *,
    baseline_descriptions: Descriptions | None = None,
    quoted_share: float = 0.25,
) -> None:
    """Writes one HTML file in which to explore a dictionary.

    Of the encoded text, it holds the passages that it shows, and an index of words. It names no folder.

    Args:
        path: The file to write. An existing file is replaced only if it is a report.
        encoded: The dictionary's codes.
        baseline: An SAE's codes, whose results are shown for comparison.
        descriptions: What `describe_blocks` returned.
        probe: A probe on the same dictionary, which gets a tab.
        compare: A second dictionary, such as one from another seed. Each block shows how well it comes back there.
        baseline_descriptions: The baseline's descriptions, with which it is compared on model-labelled domains.
        quoted_share: The largest share of the text or images that the passages may cover. With 0, the report holds
            no passage, phrase or picture, not even of a probe's texts.

    >>> import tempfile
    >>> from bsf_jax.analysis import toy_codes
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_report(f"{folder}/report.html", toy_codes())
    """
    target = paths.to_path(path)
    _check(target, encoded, probe, quoted_share)
    agreement = compare_dictionaries(encoded.dictionary, compare) if compare else None
    paths.make_folder(target.parent)
    grid = patch_grid(encoded.vocabulary)
    if grid:
        encoded = corpus.with_folder_names(encoded)

    all_domains = labellings(encoded, descriptions, baseline, baseline_descriptions)
    neighbours = encoded.neighbours(NEIGHBOURS, np.flatnonzero(encoded.dictionary.sizes))
    places = map_blocks(encoded.dictionary, neighbours)
    manifolds = gallery.Gallery.of(encoded, baseline)
    pages = blocks.BlockPages(encoded, quoted_share)
    words = WordIndex(encoded, with_phrases=quoted_share > 0 and not grid)
    index = {
        **_SETTINGS,
        **catalogue(encoded, pages.summaries, places, all_domains[0].labels, descriptions, agreement),
        "tokenCount": encoded.num_tokens,
        "patchGrid": grid,
        "domainsAreModelLabelled": all_domains[0].model is not None,
        "hasPassages": quoted_share > 0,
        "shapes": manifolds.shapes(),
    }
    parts = {  # each is made and packed only as the file is written
        "words": [{"words": words.words, "counts": words.counts.tolist()}],
        "hits": corpus.hit_parts(words),
        "quotes": (corpus.image_parts if grid else corpus.text_parts)(encoded, pages.quotes),
        "blocks": pages.parts(neighbours, agreement),
    }
    page = _template().stream(
        title=_title(encoded.dictionary),
        encoded=encoded,
        dictionary=encoded.dictionary,
        baseline=baseline and baseline.dictionary,
        is_images=bool(grid),
        has_passages=quoted_share > 0,
        corpus=corpus.corpus_facts(encoded, pages.quotes),
        manifolds=manifolds,
        log=_training_log(encoded),
        labellings=all_domains,
        descriptions=descriptions,
        agreement=agreement and agreement.summary(),
        probe=probe,
        index=index,
        parts=parts,
    )
    with files.replacing(target) as partial:
        page.dump(str(partial), "utf-8")


def _check(target: Path, encoded: EncodedCorpus, probe: Probe | None, quoted_share: float) -> None:
    if not 0 <= quoted_share <= 1:
        raise BsfError(f"The quoted share must be from 0 to 1, and it is {quoted_share}.")
    if target.exists() and (target.is_dir() or SIGNATURE.encode() not in paths.read_range(target, 0, 1024)):
        raise BsfError(f"{target} is not a report, and would be overwritten. Choose another name.")
    if probe and probe.dictionary.digest != encoded.dictionary.digest:
        raise BsfError("The probe was fitted on another dictionary than the one that wrote these codes.")


def _title(dictionary: Dictionary) -> str:
    site = dictionary.site
    if not site:
        return "A dictionary"
    return f"{corpus.model_name(site.model, site.is_local) or 'A model'}, {_PLACES[site.kind]} {site.layer}"


def _training_log(encoded: EncodedCorpus) -> charts.Log:
    if not encoded.run or not (encoded.run / "metrics.jsonl").exists():
        return []
    whole_lines = files.read_bytes(encoded.run / "metrics.jsonl").split(b"\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsf_jax.report", "assets"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "shown": _shown,
        "percent": _percent,
        "pack": pack,
        "file_name": corpus.file_name,
        "model_name": corpus.model_name,
    }
    environment.globals |= {
        "charts": charts,
        "columns": columns,
        "chart_url": _chart_url,
        "figure_url": drawing.as_url,
        "probe_figure": probe_figure,
        "probe_results": probe_results,
        "plots": gallery.plots,
        "import_map": _import_map(),
        "LEVEL": LEVEL,
        "CLEAR_MARGIN": CLEAR_MARGIN,
    }
    return environment.get_template("page.html")


def _shown(value: Any, style: str) -> str:
    return "\N{EN DASH}" if value is None else format(value, style)


def _percent(share: float | None) -> str:
    """Returns a share as a percentage, with enough digits that only none is 0% and only all is 100%.

    >>> _percent(0.25), _percent(1 / 1024), _percent(0.9996), _percent(1.0)
    ('25%', '0.098%', '99.96%', '100%')
    """
    if share is None or not 0 < share < 1:
        return _shown(share, ".0%")
    decimals = max(0, 1 - math.floor(math.log10(100 * min(share, 1 - share))))
    return f"{round(100 * share, decimals):g}%"


def _chart_url(draw: Callable[..., None], *data: Any, width: float = 4.2) -> str:
    """Draws one of `charts`, and returns it as the URL of an SVG file."""
    figure, (panel,) = drawing.panels(1, 1, width=width, height=3)
    draw(panel, *data)
    return drawing.as_url(figure)


def _import_map() -> dict[str, Any]:
    """Maps the name of each JavaScript module to its content, so that the modules import each other from one file."""
    assets = importlib.resources.files("bsf_jax.report") / "assets"
    scripts = sorted((file for file in assets.iterdir() if file.name.endswith(".js")), key=lambda file: file.name)
    return {"imports": {file.name: data_url(file.read_bytes(), "text/javascript") for file in scripts}}
