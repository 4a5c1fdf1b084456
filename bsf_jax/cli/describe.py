"""`bsf describe`: has a language model describe blocks, and scores its descriptions."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_count, count_from
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import Column, explained_table

_ROWS_SHOWN = 20
_SCORE_MEANING = (
    "Balanced accuracy with which the scorer predicts where the block fires, in documents that it was not described "
    "from. Guessing gets 0.5."
)


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser(
        "describe",
        help="have a language model describe blocks, and score its descriptions",
        description="Have a language model describe blocks, and score its descriptions. The same command resumes.",
    )
    parser.add_argument("codes", help="a folder from `bsf encode`; the descriptions are saved in it")
    which = parser.add_mutually_exclusive_group()
    add_count(which, "--count", 100, "how many blocks to draw at random", most=2**24)
    which.add_argument("--blocks", type=count_from(0, 2**24), nargs="+", help="describe the blocks with these ids")
    tests = "test passages from each tenth of a block's activations; 0 skips the scoring"
    add_count(parser, "--per-decile", 2, tests, least=0, most=100)
    parser.add_argument("--domains", nargs="+", help="the domains that the judge sorts blocks into, such as law sport")
    parser.add_argument(
        "--scorer", metavar="MODEL", help="the model that tests each description on new passages (default: the judge)"
    )
    parser.add_argument("--dry-run", action="store_true", help="count the calls that it would make, and send nothing")
    parser.add_argument(
        "--embed",
        action="store_true",
        help="use no judge: list every block's main words, and have a small embedding model on this machine choose "
        "domains and score --count blocks; this downloads the model, and needs PyTorch",
    )
    studies.add_embedder(parser)
    studies.add_judge(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    from bsf_jax.analysis.descriptions.describing import merge_descriptions
    from bsf_jax.formats import files, paths

    result = _describe(arguments)
    if arguments.dry_run:
        return result
    merged = merge_descriptions(studies.saved(arguments.codes, studies.DESCRIPTIONS), result)
    files.write_json(paths.to_path(arguments.codes) / studies.DESCRIPTIONS, merged)
    # The overall score covers every block described so far, as in the report. The rows are this command's only.
    del merged["other_judges"]
    return merged | {"blocks": result["blocks"]}


def format_result(result: dict[str, Any]) -> str:
    """Returns the first descriptions as a table, and the overall scores."""
    if "labels" not in result:
        return f"At most {result['calls']:,} calls."
    labelled = f"model-labelled by {result['explainer']}"
    columns = {
        "block": Column("Block"),
        "score": Column("Score", "{:.2f}", _SCORE_MEANING),
        "domain": Column("Domain", "{}", f"It is {labelled}."),
        # `!r` escapes control characters, so that a model's text cannot act on the terminal.
        "description": Column("Top words" if result.get("are_word_lists") else f"Description, {labelled}", "{!r:.100}"),
    }
    lines = [explained_table(result["blocks"][:_ROWS_SHOWN], columns), ""]
    if len(result["blocks"]) > _ROWS_SHOWN:
        shown = f"{_ROWS_SHOWN} of {len(result['blocks']):,} blocks"
        lines.append(f"These are {shown}, scored ones first. {studies.DESCRIPTIONS} has them all.")
    if "score" in result:
        scored = result["scored_blocks"] or "those of an earlier command"
        lines.append(f"Blocks scored so far by {result['scorer']}: {scored}.")
    for label, key in (("Balanced accuracy", "score"), ("Control, with other blocks' descriptions", "shuffled")):
        score = result.get(key)
        if score and score["accuracy"] is not None:
            low, high = score["interval"]
            deciles = " ".join("-" if value is None else f"{value:.2f}" for value in score["by_decile"])
            lines.append(f"{label}: {score['accuracy']:.3f} (95% interval {low:.3f} to {high:.3f})")
            lines.append(f"  by decile of activation, weakest first: {deciles}")
    return "\n".join(lines)


def _describe(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import load_codes
    from bsf_jax.analysis.descriptions.describing import describe_blocks, describe_by_embedding
    from bsf_jax.analysis.descriptions.word_domains import DOMAINS

    options = {
        "blocks": arguments.blocks or arguments.count,
        "per_decile": arguments.per_decile,
        "domains": arguments.domains or DOMAINS,
    }
    if arguments.embed or arguments.embedder:
        if arguments.endpoint or arguments.judge or arguments.scorer or arguments.dry_run:
            raise BsfError("--embed uses no judge, so it takes none of --endpoint, --judge, --scorer and --dry-run.")
        model = arguments.embedder or studies.DEFAULT_EMBEDDER
        return describe_by_embedding(load_codes(arguments.codes), studies.embedder_in(arguments), model, **options)
    if not (arguments.endpoint or arguments.judge):
        raise BsfError("Name a judge with --endpoint and --judge, or use --embed, which needs no server.")
    explainer = studies.judge_in(arguments, arguments.codes)
    scorer = studies.judge_in(arguments, arguments.codes, arguments.scorer)
    return describe_blocks(load_codes(arguments.codes), explainer, scorer, dry_run=arguments.dry_run, **options)
