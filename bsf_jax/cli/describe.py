"""`bsf describe`."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import cell, count_from, refuse, table

_SHOWN = 20


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    summary = "have a language model describe blocks, and score its descriptions"
    parser = commands.add_parser("describe", help=summary, description=f"Run it again to resume: {summary}.")
    parser.add_argument("codes", help="a folder from `bsf encode`, which gets the descriptions too")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--count", type=count_from(1, 2**24), default=100, help="blocks drawn at random (default: 100)")
    which.add_argument("--blocks", type=count_from(0, 2**24), nargs="+", help="these blocks")
    parser.add_argument(
        "--per-decile", type=count_from(0, 100), default=2, help="passages to score; 0 scores nothing (default: 2)"
    )
    parser.add_argument("--domains", nargs="+", help="those to choose among")
    parser.add_argument("--scorer", metavar="MODEL", help="the model that predicts; by default, the judge")
    parser.add_argument("--dry-run", action="store_true", help="only count the calls")
    studies.add_judge(parser, required=True)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.analysis import describe_blocks, load_codes
    from bsf_jax.analysis.descriptions import DOMAINS, merge_descriptions
    from bsf_jax.formats import files, paths

    judges = [studies.judge_in(arguments, arguments.codes, model) for model in (None, arguments.scorer)]
    options = arguments.blocks or arguments.count, arguments.per_decile, arguments.domains or DOMAINS, arguments.dry_run
    result = describe_blocks(load_codes(arguments.codes), judges[0], judges[1], *options)
    if arguments.dry_run:
        return result
    merged = merge_descriptions(studies.saved(arguments.codes, studies.DESCRIPTIONS), result)
    files.write_json(paths.to_path(arguments.codes) / studies.DESCRIPTIONS, merged)
    # The headline is that of every block described so far, as in the report. The rows are this command's.
    return {key: value for key, value in merged.items() if key != "other_judges"} | {"blocks": result["blocks"]}


def format_result(result: dict[str, Any]) -> str:
    if "labels" not in result:
        return f"At most {result['calls']:,} calls."
    rows = [
        [str(row["block"]), cell(row.get("score"), ".2f"), row["domain"] or "", repr(row["description"])[1:-1][:100]]
        for row in result["blocks"][:_SHOWN]
    ]
    lines = [table(("Block", "Score", "Domain", f"Description, model-labelled by {result['explainer']}"), rows)]
    if len(result["blocks"]) > _SHOWN:
        lines.append(f"These are the first {_SHOWN} of {len(result['blocks']):,}. {studies.DESCRIPTIONS} has them all.")
    if "score" in result:
        count = result["scored_blocks"]
        lines.append(f"Blocks scored so far by {result['scorer']}: {count or 'those of an earlier command'}.")
    for name, key in (("Balanced accuracy", "score"), ("With shuffled descriptions", "shuffled")):
        if (score := result.get(key)) and score["accuracy"] is not None:
            deciles = " ".join(cell(value, ".2f") or "-" for value in score["by_decile"])
            low, high = score["interval"]
            lines.append(
                f"{name}: {score['accuracy']:.3f} ({low:.3f} to {high:.3f}). From the weakest decile: {deciles}"
            )
    return "\n".join(lines)
