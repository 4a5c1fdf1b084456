"""`bsf harvest`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_fields, refuse
from bsf_jax.config import parse_count


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    summary = "save a model's activations as a store"
    parser = commands.add_parser(
        "harvest", help=summary, description=f"Run the same command again to resume: {summary}."
    )
    parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--layer",
        dest="layers",
        required=True,
        type=int,
        nargs="+",
        help="save the residual leaving this block, counted from 0; several get a store each, in OUT/layer-L",
    )
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--text", nargs="+", help="files or folders of text or tables, or dataset:NAME")
    inputs.add_argument("--images", nargs="+", help="files or folders of images, for a vision model")
    parser.add_argument("--tokens", required=True, type=parse_count, help="how many to save, such as 1e6")
    parser.add_argument("--out", required=True, help="the store's folder")
    add_fields(parser, "revision", "text_field", "context_length", "dtype", "backend", "trust_remote_code")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.data.harvest import earlier_header, harvest_layers
    from bsf_jax.data.inputs import open_stream
    from bsf_jax.formats.paths import to_path
    from bsf_jax.formats.site import Site

    out, layers = to_path(arguments.out), sorted(set(arguments.layers))
    arguments.layer = layers[-1]
    outs = {layer: out / f"layer-{layer}" if layers[1:] else out for layer in layers}
    earlier = earlier_header(outs.values())
    site = Site.from_header(earlier) if earlier else None
    stream = open_stream(arguments, arguments.text or arguments.images, arguments.tokens, earlier=site)
    stores = harvest_layers(stream, outs)
    counts = {"documents": len(stores[0].layout.document_ids), "shards": stores[0].num_shards}
    folders = {"path": str(out), "stores": [str(store.folder) for store in stores]}
    return folders | stores[-1].contents.flat() | counts | {"tokens_asked": arguments.tokens}


def format_result(result: dict[str, Any]) -> str:
    holding = f"{result['tokens']:,} tokens of width {result['width']}, from {result['documents']:,} documents."
    shortfall = [f"The input ran out before {result['tokens_asked']:,}."] * (result["tokens"] < result["tokens_asked"])
    return "\n".join([f"{store} holds {holding}" for store in result["stores"]] + shortfall)
