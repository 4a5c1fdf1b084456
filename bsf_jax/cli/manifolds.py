"""`bsf manifolds`."""

import argparse
from typing import Any

from bsf_jax import left_out
from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model, cell, count_from, refuse, table
from bsf_jax.errors import BsfError


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("manifolds", help="find the blocks that keep a family's order, or new shapes")
    parser.add_argument("codes", nargs="+", help="folders from `bsf encode`; with --templates, dictionaries will do")
    studies.add_family(parser, nargs="+", default=[])
    parser.add_argument("--new", action="store_true", help="look for shapes with no family given")
    parser.add_argument("--top", type=count_from(1), default=12, help="how many new ones to give (default: 12)")
    parser.add_argument("--figure", type=studies.png_path, metavar="FILE.png", help="draw them")
    add_model(parser)
    studies.add_judge(parser, required=False)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)
    if arguments.new and (arguments.family or arguments.templates):
        raise BsfError("--new takes neither --family nor --templates.")
    return _new(arguments) if arguments.new else _known(arguments)


def _known(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import FAMILIES, load_family
    from bsf_jax.analysis.manifolds import find_manifolds

    families = [load_family(name, arguments.ring) for name in arguments.family or FAMILIES]
    found, rows, skipped, load_model = [], [], [], studies.model_loader(arguments)
    for path in arguments.codes:
        texts = studies.family_texts(path, arguments.templates, load_model)
        manifolds, reasons = find_manifolds(texts, families, arguments.latents)
        found += manifolds
        rows += [{"codes": path} | manifold.summary() for manifold in manifolds]
        skipped += [f"{path}: {reason}" for reason in reasons]
    if not rows:
        raise BsfError("\n".join(skipped))
    if arguments.figure:
        from bsf_jax.report.figures import manifolds_figure

        studies.save_figure(manifolds_figure(found), arguments.figure)
    return {"manifolds": sorted(rows, key=lambda row: row["family"]), "skipped": skipped}


def _new(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import discover_manifolds, judge_families, load_codes

    best, rows, counts = [], [], {}
    for path in arguments.codes:
        judge = studies.judge_in(arguments, path) if arguments.endpoint or arguments.judge else None
        found = discover_manifolds(load_codes(path), arguments.latents)
        counts[path] = len(found)
        found = found[: arguments.top]
        if judge:
            found = judge_families(found, judge)
            left_out.report(
                sum(each.is_family is None for each in found), "opinion", "the judge said neither yes nor no"
            )
        best += found
        rows += [{"codes": path} | candidate.summary() for candidate in found]
    if arguments.figure and best:
        from bsf_jax.report.figures import candidates_figure

        studies.save_figure(candidates_figure(best), arguments.figure)
    return {"candidates": rows, "found": counts}


def format_result(result: dict[str, Any]) -> str:
    return _describe_new(result) if "candidates" in result else _describe_known(result)


def _describe_new(result: dict[str, Any]) -> str:
    opinions = {None: "", True: "yes", False: "no"}
    is_judged = any(row["is_family"] is not None for row in result["candidates"])
    header = ["Codes", "Block", "Shape", "Score"]
    if is_judged:
        header.append("Family (model-labelled)")
    rows = []
    for row in result["candidates"]:
        cells = [row["codes"], _blocks(row), row["shape"], f"{row['score']:.1f}"]
        if is_judged:
            cells.append(opinions[row["is_family"]])
        rows.append([*cells, " ".join(map(repr, row["labels"]))[:100]])
    counts = [f"{path}: {count} blocks have a shape." for path, count in result["found"].items()]
    return "\n".join([table([*header, "Words"], rows), *counts])


def _describe_known(result: dict[str, Any]) -> str:
    def figures(row: dict[str, Any]) -> list[str]:
        return [cell(row.get(key), style) for key, style in styles.items()]

    styles = {"tokens": ",", "firing": ".0%", "order": ".2f", "chance_order": ".2f", "p_value": ".4f"}
    styles |= {"plane_share": ".0%", "plane_ratio": ".0f"}
    header = "Family", "Codes", "Members", "Block", "Tokens", "Fires on", "Order", "Null", "p", "Plane", "Times random"
    rows = []
    for row in result["manifolds"]:
        members = f"{len(row['labels'])} of {row['family_size']}"
        rows.append([row["family"], row["codes"], members, _blocks(row), *figures(row)])
        rows += [["", "runner-up", "", str(other["block"]), *figures(other)] for other in row["runners_up"]]
    return "\n".join([table(header, rows), *result["skipped"]])


def _blocks(row: dict[str, Any]) -> str:
    return ",".join(map(str, row["blocks"]))
