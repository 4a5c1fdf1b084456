"""`bsf harvest`: saves a model's activations as a store."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_fields
from bsf_jax.config import FIELDS, parse_count


def add_parsers(commands: Any) -> None:
    """Adds the command and its flags."""
    parser = commands.add_parser(
        "harvest",
        help="save a model's activations to disk, to train on them several times",
        description="Runs text or images through a model, and saves its activations in a folder, called a store. "
        "If it is interrupted, the same command resumes it.",
    )
    parser.add_argument("--model", required=True, help="The model's name on the Hugging Face Hub, or its folder.")
    parser.add_argument(
        "--layer",
        dest="layers",
        metavar="L",
        required=True,
        type=int,
        nargs="+",
        help="The layer to read, counted from 0. Several layers get a store each, in OUT/layer-L.",
    )
    parser.add_argument(
        "--site",
        default="residual",
        choices=FIELDS["data.site"].choices,
        help="What to save: the residual stream that leaves the layer (the default), or what the layer's MLP or "
        "attention adds to that stream.",
    )
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--text", nargs="+", help="Files or folders of text or tables, or dataset:NAME on the Hub.")
    inputs.add_argument("--images", nargs="+", help="Files or folders of images, for a vision model.")
    parser.add_argument("--tokens", required=True, type=parse_count, help="How many tokens to save, such as 1e6.")
    parser.add_argument("--out", required=True, help="The folder to write the store to.")
    add_fields(parser, "revision", "text_field", "context_length")
    add_fields(parser, "dtype", "max_rounding_noise", "backend", "trust_remote_code")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Writes the stores, and returns what `--json` prints."""
    from bsf_jax.data.harvest import earlier_header, harvest_layers
    from bsf_jax.data.inputs import open_stream
    from bsf_jax.formats.paths import to_path
    from bsf_jax.formats.site import Site

    out = to_path(arguments.out)
    layers = sorted(set(arguments.layers))
    outs = {layer: out / f"layer-{layer}" if len(layers) > 1 else out for layer in layers}
    earlier = earlier_header(outs.values())
    earlier_site = Site.from_header(earlier) if earlier else None
    arguments.layer = layers[-1]  # the flags stand in for a config's `data` section
    stream = open_stream(arguments, arguments.text or arguments.images, arguments.tokens, earlier=earlier_site)
    stores = harvest_layers(stream, outs)
    return {
        "path": str(out),
        "stores": [str(store.folder) for store in stores],
        **stores[-1].contents.flat(),
        "site": arguments.site,
        "documents": len(stores[0].layout.document_ids),
        "shards": stores[0].num_shards,
        "tokens_asked": arguments.tokens,
    }


def format_result(result: dict[str, Any]) -> str:
    """Returns a line for each store."""
    contents = f"{result['tokens']:,} tokens of width {result['width']}, from {result['documents']:,} documents"
    lines = [f"{store} holds {contents}." for store in result["stores"]]
    if result["tokens"] < result["tokens_asked"]:
        lines.append(f"The input ran out before the {result['tokens_asked']:,} tokens that were asked for.")
    return "\n".join(lines)
