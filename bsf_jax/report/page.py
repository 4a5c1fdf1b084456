"""The report: one HTML file, which needs no server and no network."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from tqdm import tqdm

from bsf_jax.analysis import FAMILIES, EncodedCorpus, Probe, discover_manifolds, domains, map_blocks
from bsf_jax.analysis.manifolds import find_manifolds
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.report import drawing, figures
from bsf_jax.report.blocks import BlockPages

_BLOCKS_PER_CHUNK = 64  # a chunk is unpacked only when one of its blocks is opened
_CANDIDATES = 9
SIGNATURE = '<meta name="generator" content="bsf_jax">'


def write_report(
    path: paths.PathLike,
    encoded: EncodedCorpus,
    baseline: EncodedCorpus | None = None,
    descriptions: Mapping[str, Any] | None = None,
    probe: Probe | None = None,
) -> None:
    """`baseline` is an SAE's codes, to show beside the block's. `descriptions` are from `describe_blocks`."""
    target, dictionary = paths.to_path(path), encoded.dictionary
    if target.exists() and (target.is_dir() or SIGNATURE.encode() not in paths.read_range(target, 0, 1024)):
        raise BsfError(f"{target} is not a report, and would be overwritten. Choose another name.")
    if probe and probe.dictionary.digest != dictionary.digest:
        raise BsfError("The probe was fitted on another dictionary than the one that wrote these codes.")
    paths.make_folder(target.parent)
    labels, labelled_by = _labels(encoded, descriptions)
    neighbours = encoded.neighbours(domains.NEIGHBOURS, np.flatnonzero(dictionary.sizes))
    pages, searched, chunks = BlockPages(encoded, neighbours), list[list[str]](), []
    for first in tqdm(range(0, encoded.num_blocks, _BLOCKS_PER_CHUNK), desc="Writing blocks", delay=5, leave=False):
        tokens, details = zip(
            *map(pages.page, range(first, min(first + _BLOCKS_PER_CHUNK, encoded.num_blocks))), strict=True
        )
        searched += tokens
        chunks.append(_packed(details))
    places = map_blocks(dictionary, neighbours)
    places -= np.nanmin(places, axis=0)
    places = np.nan_to_num(1000 * places / np.maximum(np.nanmax(places, axis=0), 1e-9), nan=-(10**6))  # out of sight
    names = sorted(set(filter(None, labels)))
    index = {
        "places": places.round().astype(int).tolist(),
        "domains": names,
        "domainOf": [names.index(label) if label else -1 for label in labels],
        "palette": [*drawing.PALETTE, drawing.UNLABELLED],
        "uses": encoded.uses.tolist(),
        "tokenCount": encoded.num_tokens,
        "tokens": searched,
        "descriptions": {row["block"]: row for row in descriptions["blocks"]} if descriptions else {},
        "chunkSize": _BLOCKS_PER_CHUNK,
        "hasDirections": dictionary.frames.shape[1] > 1,
    }
    shown = {"index": _packed(index), "chunks": chunks, "labelled_by": labelled_by, "descriptions": descriptions}
    shown |= _gallery(encoded, baseline) | _metrics(encoded, baseline, labels)
    with files.replacing(target) as partial:
        _template().stream(encoded=encoded, probe=probe and probe.comparison, figures=figures, **shown).dump(
            str(partial), "utf-8"
        )


def _labels(encoded: EncodedCorpus, descriptions: Mapping[str, Any] | None) -> tuple[Sequence[str | None], str]:
    """The judge's domains, where it has labelled more blocks than the documents do."""
    options = [(domains.document_domains(encoded), "the documents' domain field")]
    if descriptions:
        options.append((domains.judged_domains(encoded, descriptions), f"{descriptions['explainer']} (model-labelled)"))
    return max(options, key=lambda option: sum(map(bool, option[0])))


def _gallery(encoded: EncodedCorpus, baseline: EncodedCorpus | None) -> dict[str, Any]:
    families = list(FAMILIES.values())
    size = max(2, encoded.dictionary.frames.shape[1] if baseline else 4)
    known, skipped = find_manifolds(lambda _: encoded, families)
    others = find_manifolds(lambda _: baseline, [each.family for each in known], size)[0] if baseline else []
    candidates = discover_manifolds(encoded)
    beside = {each.family.name: each for each in others}
    return {
        "known": sorted(known, key=lambda each: each.p_value),
        "beside": beside,
        "skipped": skipped,
        "candidates": candidates[:_CANDIDATES],
        "found": len(candidates),
    }


def _metrics(encoded: EncodedCorpus, baseline: EncodedCorpus | None, labels: Sequence[str | None]) -> dict[str, Any]:
    clusterings = {}
    for each, its_labels in [
        (encoded, labels),
        *([(baseline, domains.document_domains(baseline))] if baseline else []),
    ]:
        if domains.has_enough(its_labels):
            clusterings[each.dictionary.kind + " (baseline)" * (each is baseline)] = domains.cluster(each, its_labels)
    log = encoded.run / "metrics.jsonl" if encoded.run else None
    lines = files.read_bytes(log).split(b"\n")[:-1] if log and log.exists() else []
    return {"clusterings": clusterings, "curves": list(map(json.loads, lines))}


def _packed(content: Any) -> str:
    """In base 64, no text of the corpus can end the element that holds it."""
    return base64.b64encode(gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 4, mtime=0)).decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bsf_jax.report", "assets"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["png"] = lambda figure: (
        f"data:image/png;base64,{base64.b64encode(drawing.as_png(figure)).decode()}"
    )
    environment.filters["shown"] = lambda value, style: "\N{EN DASH}" if value is None else format(value, style)
    return environment.get_template("page.html")
