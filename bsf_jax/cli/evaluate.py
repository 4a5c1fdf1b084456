"""`bsf eval`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_request, cell, count_from, refuse, request_in, share, table

_LINES = {
    "fvu": ("FVU", ".4f"),
    "active_blocks": ("Active blocks", ".1f"),
    "active_latents": ("Active latents", ".1f"),
    "dead": ("Dead blocks", ".1%"),
    "dense": ("Dense blocks", ".1%"),
    "loss_rise": ("Rise in cross-entropy", ".4f"),
    "recovered": ("Loss recovered", ".1%"),
    "kl": ("KL", ".4f"),
    "description_bits": ("Description length, bits", ".1f"),
    "effective_dimensions": ("Effective dimensions", ".2f"),
    "duplicates": ("Near-duplicate blocks", ".1%"),
}


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("eval", help="compare dictionaries on the same held-out tokens")
    parser.add_argument(
        "dictionaries", nargs="+", help="exports or workdirs, other tools' folders, or Hub repositories"
    )
    add_request(parser)
    parser.add_argument("--tokens", type=count_from(2, 2**32), default=2**17, help="the most to use (default: 131072)")
    parser.add_argument(
        "--splice-tokens",
        type=count_from(0, 2**32),
        default=2**13,
        help="of those, to splice; 0 for none (default: 8192)",
    )
    parser.add_argument("--refit", action="store_true", help="add each with its codes refitted by least squares")
    parser.add_argument("--distortion", type=share, default=0.1, help="the FVU for description lengths (default: 0.1)")
    parser.add_argument("--batch-size", type=count_from(1), default=1024, help="tokens encoded at once (default: 1024)")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.analysis import load_dictionary
    from bsf_jax.evaluation.table import evaluate

    dictionaries = {name: load_dictionary(name) for name in arguments.dictionaries}
    options = {
        name: getattr(arguments, name) for name in ("tokens", "splice_tokens", "refit", "distortion", "batch_size")
    }
    return evaluate(dictionaries, request_in(arguments), **options)


def format_result(result: dict[str, Any]) -> str:
    rows = result["dictionaries"]
    lines = [["Kind", *(f"{row['kind']} {row['blocks']} x {row['block_size']}" for row in rows)]]
    lines += [
        [name, *(cell(row[key], style) for row in rows)] for key, (name, style) in _LINES.items() if key in rows[0]
    ]
    which = "tokens that training held out" if result["held_out"] else "tokens"
    notes = f"On {result['tokens']:,} {which}, {result['masked']:.2%} of them masked."
    if "spliced_tokens" in result:
        notes += f" {result['spliced_tokens']:,} were spliced, with a clean loss of {rows[0]['clean_loss']:.4f}."
    if unknown := result["training_data_unknown"]:
        notes += f" They may include training data of {', '.join(unknown)}."
    header = ["", *("  refitted" if row["refitted"] else row["name"] for row in rows)]
    return f"{table(header, lines)}\n{notes} Description lengths are at an FVU of {result['distortion']}."
