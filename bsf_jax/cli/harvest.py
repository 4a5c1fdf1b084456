"""`bsf harvest`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import refuse
from bsf_jax.config import FIELDS, parse_count


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    summary = "save a language model's activations as a store"
    parser = commands.add_parser(
        "harvest", help=summary, description=f"Run the same command again to resume: {summary}."
    )
    parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--layer", required=True, type=int, help="save the residual leaving this block, counted from 0")
    parser.add_argument(
        "--text", required=True, nargs="+", help="plain or JSON Lines files, gzipped or not, or folders"
    )
    parser.add_argument("--tokens", required=True, type=parse_count, help="how many to save, such as 1e6")
    parser.add_argument("--out", required=True, help="the store's folder")
    for name in ("revision", "text_field", "context_length", "dtype"):
        field = FIELDS[f"data.{name}"]
        flag, default = f"--{name.replace('_', '-')}", field.default
        explanation = f"{field.doc} Default: {default}." if default else field.doc
        parser.add_argument(flag, default=default, type=type(default), choices=field.choices or None, help=explanation)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax import lm
    from bsf_jax.data.harvest import harvest
    from bsf_jax.data.stream import Stream
    from bsf_jax.formats.paths import to_path

    out = to_path(arguments.out)
    model = lm.load(arguments.model, arguments.revision or None, arguments.dtype)
    text, tokens = arguments.text, arguments.tokens
    stream = Stream(model, arguments.layer, text, tokens, arguments.context_length, arguments.text_field)
    store = harvest(stream, out)
    counts = {"documents": len(store.layout.document_ids), "shards": store.num_shards, "tokens_asked": tokens}
    return {"path": str(store.folder), **store.contents.flat(), **counts}


def describe(result: dict[str, Any]) -> str:
    line = f"{result['path']} holds {result['tokens']:,} tokens of width {result['width']}"
    shortfall = (
        f" The text ran out before {result['tokens_asked']:,}." if result["tokens"] < result["tokens_asked"] else ""
    )
    return f"{line}, from {result['documents']:,} documents.{shortfall}"
