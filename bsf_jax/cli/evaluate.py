"""`bsf eval`: compares dictionaries on the same held-out tokens."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_request, cell, count_from, refuse, request_in, share, table
from bsf_jax.cli.legends import Metric, legend

_METRICS = {
    "fvu": Metric("FVU", ".4f", "Fraction of variance unexplained: 0 is a perfect reconstruction, and 1 is the mean."),
    "active_blocks": Metric("Active blocks", ".1f", "Blocks that fire on a token, on average."),
    "active_latents": Metric("Active latents", ".1f", "The total dimensions of those blocks."),
    "dead": Metric("Dead blocks", ".1%", "Blocks that fire on none of these tokens."),
    "dense": Metric("Dense blocks", ".1%", "Blocks that fire on more than 10% of these tokens."),
    "loss_rise": Metric(
        "Rise in cross-entropy", ".4f", "In nats a token, when the reconstruction is spliced into the language model."
    ),
    "recovered": Metric("Loss recovered", ".1%", "100% if splicing costs nothing; 0% if it costs as much as zeros do."),
    "kl": Metric("KL divergence", ".4f", "From the model's own predictions to its spliced ones, in nats a token."),
    "description_bits": Metric(
        "Description length", ".1f", "Bits to store a token at an FVU of {distortion}. Fewer is better."
    ),
    "effective_dimensions": Metric("Effective dimensions", ".2f", "How many of its dimensions a block really uses."),
    "duplicates": Metric("Near-duplicate blocks", ".1%", "Blocks that overlap another block by more than 0.9."),
}


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    """Declares the command and its flags."""
    parser = commands.add_parser("eval", help="measure dictionaries side by side, on the same held-out tokens")
    parser.add_argument("dictionaries", nargs="+", help="exports, workdirs, other tools' folders, or Hub repositories")
    add_request(parser)
    parser.add_argument(
        "--tokens", type=count_from(2, 2**32), default=2**17, help="the most tokens to evaluate on (default: 131072)"
    )
    parser.add_argument(
        "--splice-tokens",
        type=count_from(0, 2**32),
        default=2**13,
        help="how many tokens to use for the spliced loss, which runs the language model; 0 skips it (default: 8192)",
    )
    parser.add_argument(
        "--refit", action="store_true", help="also measure each dictionary with its codes refitted by least squares"
    )
    parser.add_argument(
        "--distortion", type=share, default=0.1, help="the FVU at which description lengths are given (default: 0.1)"
    )
    parser.add_argument(
        "--batch-size", type=count_from(1), default=1024, help="how many tokens to encode at once (default: 1024)"
    )
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    refuse(extras)

    from bsf_jax.analysis import load_dictionary
    from bsf_jax.evaluation.table import evaluate

    return evaluate(
        {name: load_dictionary(name) for name in arguments.dictionaries},
        request_in(arguments),
        tokens=arguments.tokens,
        splice_tokens=arguments.splice_tokens,
        refit=arguments.refit,
        distortion=arguments.distortion,
        batch_size=arguments.batch_size,
    )


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as a table with a column for each dictionary."""
    entries = result["dictionaries"]
    metrics = {key: metric for key, metric in _METRICS.items() if key in entries[0]}
    header = ["", *("(refitted)" if entry["refitted"] else entry["name"] for entry in entries)]
    rows = [["Kind, blocks x size", *(f"{each['kind']} {each['blocks']} x {each['block_size']}" for each in entries)]]
    rows += [[metric.label, *(cell(entry[key], metric.style) for entry in entries)] for key, metric in metrics.items()]
    meanings = {metric.label: metric.meaning.format(**result) for metric in metrics.values()}
    return "\n".join([table(header, rows), legend(meanings), "", _about_the_tokens(result)])


def _about_the_tokens(result: dict[str, Any]) -> str:
    which = "tokens that training held out" if result["held_out"] else "tokens"
    lines = [f"Measured on {result['tokens']:,} {which}. {result['masked']:.2%} were masked for their outlying norms."]
    if unknown := result["training_data_unknown"]:
        lines.append(f"They may include training data of {', '.join(unknown)}.")
    if "spliced_tokens" in result:
        clean_loss = result["dictionaries"][0]["clean_loss"]
        lines.append(f"Splicing used {result['spliced_tokens']:,} tokens. The model's own loss is {clean_loss:.4f}.")
    return "\n".join(lines)
