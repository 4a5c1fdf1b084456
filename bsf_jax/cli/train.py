"""`bsf train`."""

import argparse
import dataclasses
import textwrap
from typing import Any

from bsf_jax.cli.arguments import PREFIX, add_config, say_default_config
from bsf_jax.config import FIELDS, checked, load_config


def add_parsers(commands: Any) -> None:
    """Adds the command and its arguments."""
    parser = commands.add_parser(
        "train",
        help="train a dictionary and export it",
        description="Train a dictionary and export it. Run the same command again to resume.",
        epilog="\n".join(["config fields, with their defaults in `base`:", *map(_field_help, FIELDS)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_config(parser)
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints, metrics and the export")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    config = checked(load_config(arguments.config, arguments.overrides))
    say_default_config(arguments.config, arguments.overrides)

    from bsf_jax.training import train

    return dataclasses.asdict(train(config, arguments.workdir))


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as text for a terminal."""
    metrics = result["metrics"]
    lines = [f"Trained on {metrics['tokens']:,} tokens in {metrics['step']:,} steps."]
    if "masked" in metrics:
        lines.append(f"Training tokens masked: {metrics['masked']:.2%}")
    if "eval_fvu" in metrics:
        masked = f"{metrics['eval_masked']:.2%} of those masked"
        lines.append(f"Held-out FVU: {metrics['eval_fvu']:.4f} ({metrics['eval_tokens']:,} tokens, {masked})")
    lines.append(f"Active for each token: {metrics['active_blocks']} blocks, {metrics['active_latents']} latents")
    lines.append(
        f"Dead blocks: {metrics['dead']:.2%} (not selected in the last {metrics['dead_after_tokens']:,} tokens)"
    )
    if "sizes" in metrics:
        lines.append("Blocks by size: " + ", ".join(f"{n} of size {size}" for size, n in enumerate(metrics["sizes"])))
    if result["examples"]:
        lines.append("Some blocks, with the share of held-out tokens that they fire on, and their top tokens:")
    for example in result["examples"]:
        lines.append(f"  {example['block']:>6} {example['frequency']:6.1%}  {' '.join(map(repr, example['tokens']))}")
    return "\n".join([*lines, f"Dictionary: {result['export']}"])


def _field_help(key: str) -> str:
    field = FIELDS[key]
    choices = f" One of {', '.join(field.choices)}." if field.choices else ""
    doc = textwrap.fill(field.doc + choices, width=100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"  {PREFIX}{key}={field.default}\n{doc}"
