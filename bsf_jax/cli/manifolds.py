"""`bsf manifolds`: finds the blocks that keep a word family's order, or blocks that hold new shapes."""

import argparse
from typing import Any

from bsf_jax import left_out
from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model, count_from, table
from bsf_jax.cli.legends import legend
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import MANIFOLDS, cells, meanings

_KNOWN_COLUMNS = {
    "Members": "How many of the family's members occur often enough to be scored.",
    "Found": "Whether the order passes the control, with p below 0.05.",
    "Block": "The best block, chosen on half of the documents and scored on the others. For an SAE, its best latents.",
}
_NEW_COLUMNS = {
    "Shape": "What the block's most frequent words form inside it.",
    "Score": "-log10 of the shape's p-value, reduced if most of the evidence comes from one document.",
    "Words": "Those words, in their order along the shape.",
}
_OPINION = {"Family (model-labelled)": "Whether the judge thinks that the words belong together."}


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser(
        "manifolds", help="find the blocks that hold word families, such as the months, in order; or find new shapes"
    )
    parser.add_argument("codes", nargs="+", help="folders from `bsf encode`; with --templates, dictionaries also work")
    studies.add_family(parser, nargs="+", default=[])
    parser.add_argument("--new", action="store_true", help="search all blocks for rings, lines and clusters of words")
    parser.add_argument("--top", type=count_from(1), default=12, help="how many shapes --new lists (default: 12)")
    parser.add_argument(
        "--figure", type=studies.png_path, metavar="FILE.png", help="also draw the results in this file"
    )
    add_model(parser)
    studies.add_judge(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    if arguments.new and (arguments.family or arguments.templates):
        raise BsfError("--new takes neither --family nor --templates.")
    return _find_new(arguments) if arguments.new else _find_known(arguments)


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as a table with a legend."""
    return _format_new(result) if "candidates" in result else _format_known(result)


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


def _format_known(result: dict[str, Any]) -> str:
    rows = []
    for row in result["manifolds"]:
        members = f"{len(row['labels'])} of {row['family_size']}"
        found = "yes" if row["is_found"] else "no"
        rows.append([row["family"], row["codes"], members, found, _block_ids(row), *cells(row, MANIFOLDS)])
        rows += [
            ["", "runner-up", "", "", str(other["block"]), *cells(other, MANIFOLDS)] for other in row["runners_up"]
        ]
    columns = _KNOWN_COLUMNS | meanings(MANIFOLDS)
    lines = [table(["Family", "Codes", *columns], rows), legend(columns)]
    if result["skipped"]:
        lines += ["", *result["skipped"]]
    return "\n".join(lines)


def _format_new(result: dict[str, Any]) -> str:
    is_judged = any(row["is_family"] is not None for row in result["candidates"])
    opinion = _OPINION if is_judged else {}
    rows = []
    for row in result["candidates"]:
        answer = [{None: "", True: "yes", False: "no"}[row["is_family"]]] if is_judged else []
        words = " ".join(map(repr, row["labels"]))[:100]
        rows.append([row["codes"], _block_ids(row), row["shape"], f"{row['score']:.1f}", *answer, words])
    header = ["Codes", "Block", "Shape", "Score", *opinion, "Words"]
    counts = [f"{path}: {count} blocks have a shape." for path, count in result["found"].items()]
    return "\n".join([table(header, rows), legend(_NEW_COLUMNS | opinion), "", *counts])


def _block_ids(row: dict[str, Any]) -> str:
    return ",".join(str(block) for block in row["blocks"])
