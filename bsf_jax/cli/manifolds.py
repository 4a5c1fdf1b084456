"""`bsf manifolds`: finds the blocks that keep a word family's order, or blocks that hold new shapes."""

import argparse
from typing import Any

from bsf_jax import left_out
from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_count, add_model
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import MANIFOLDS, Column, explained_table

_KNOWN_COLUMNS = {
    "family": Column("Family"),
    "codes": Column("Codes"),
    "members": Column("Members", "{}", "How many of the family's members occur often enough to be scored."),
    "found": Column("Found", "{}", "Whether the order passes the control, with p below 0.05."),
    "block": Column("Block", "{}", "Chosen on half of the documents and scored on the others. For an SAE, latents."),
    **MANIFOLDS,
}
_NEW_COLUMNS = {
    "codes": Column("Codes"),
    "block": Column("Block"),
    "shape": Column("Shape", "{}", "What the block's most frequent words form inside it."),
    "score": Column("Score", "{:.1f}", "-log10 of the shape's p-value, reduced if it rests mostly on one document."),
    "opinion": Column("Family (model-labelled)", "{}", "Whether the judge thinks that the words belong together."),
    "words": Column("Words", "{:.100}", "Those words, in their order along the shape."),
}
_YES_OR_NO = {True: "yes", False: "no", None: None}


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser(
        "manifolds", help="find the blocks that hold word families, such as the months, in order; or find new shapes"
    )
    parser.add_argument("codes", nargs="+", help="folders from `bsf encode`; with --templates, dictionaries also work")
    studies.add_family(parser, nargs="+", default=[])
    parser.add_argument("--new", action="store_true", help="search all blocks for rings, lines and clusters of words")
    add_count(parser, "--top", 12, "how many shapes --new lists")
    parser.add_argument("--figure", type=studies.png_path, metavar="FILE.png", help="also draw the results")
    add_model(parser)
    studies.add_judge(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    if arguments.new and (arguments.family or arguments.templates):
        raise BsfError("--new takes neither --family nor --templates.")
    return _find_new(arguments) if arguments.new else _find_known(arguments)


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as a table with a legend."""
    rows = []
    for row in result.get("manifolds") or result["candidates"]:
        row = row | {"block": ",".join(map(str, row["blocks"])), "words": " ".join(map(repr, row["labels"]))}
        if "candidates" in result:
            rows.append(row | {"opinion": _YES_OR_NO[row["is_family"]]})
        else:
            members = f"{len(row['labels'])} of {row['family_size']}"
            rows.append(row | {"members": members, "found": _YES_OR_NO[row["is_found"]]})
            rows += [other | {"codes": "runner-up"} for other in row["runners_up"]]
    counts = [f"{path}: {count} blocks have a shape." for path, count in result.get("found", {}).items()]
    text = explained_table(rows, _NEW_COLUMNS if "candidates" in result else _KNOWN_COLUMNS)
    return "\n".join([text, "", *counts, *result.get("skipped", [])]).strip()


def _find_known(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import FAMILIES, load_family
    from bsf_jax.analysis.manifolds.search import find_manifolds

    families = [load_family(name, arguments.ring) for name in arguments.family or FAMILIES]
    load_model = studies.model_loader(arguments)
    found = []
    skipped = []
    for path in arguments.codes:
        texts = studies.family_texts(path, arguments.templates, load_model)
        manifolds, reasons = find_manifolds(texts, families, arguments.latents)
        found += [(manifold, path) for manifold in manifolds]
        skipped += [f"{path}: {reason}" for reason in reasons]
    if not found:
        raise BsfError("\n".join(skipped))
    found.sort(key=lambda pair: pair[0].family.name)  # one family's rows lie together, so that folders can be compared
    if arguments.figure:
        from bsf_jax.report.figures import manifolds_figure

        studies.save_figure(manifolds_figure(*zip(*found, strict=True)), arguments.figure)
    return {"manifolds": [{"codes": path} | manifold.summary() for manifold, path in found], "skipped": skipped}


def _find_new(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import discover_manifolds, judge_families, load_codes

    found = []
    counts = {}
    for path in arguments.codes:
        judge = studies.judge_in(arguments, path) if arguments.endpoint or arguments.judge else None
        candidates = discover_manifolds(load_codes(path), arguments.latents)
        counts[path] = len(candidates)
        best = candidates[: arguments.top]
        if judge:
            best = judge_families(best, judge)
            unanswered = sum(each.is_family is None for each in best)
            left_out.report(unanswered, "opinion", "the judge said neither yes nor no")
        found += [(candidate, path) for candidate in best]
    if arguments.figure and found:
        from bsf_jax.report.figures import candidates_figure

        studies.save_figure(candidates_figure(*zip(*found, strict=True)), arguments.figure)
    return {"candidates": [{"codes": path} | candidate.summary() for candidate, path in found], "found": counts}
