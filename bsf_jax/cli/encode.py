"""`bsf encode`: writes a dictionary's sparse codes, which the analyses and the report read."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_request, count_from, request_in


def add_parsers(commands: Any) -> None:
    """Adds the command and its options."""
    parser = commands.add_parser(
        "encode",
        help="apply a dictionary to text, and save which blocks fire on each token",
        description="Applies a dictionary to text or activations, and saves each token's active blocks and their "
        "coordinates. The analyses and the report read that folder. Run the same command again to resume.",
    )
    parser.add_argument("dictionary", help="a training run's folder, an exported dictionary, or a Hub repository")
    parser.add_argument("--out", required=True, help="the folder to write the codes to")
    parser.add_argument(
        "--tokens", type=count_from(1, 2**32), default=10**6, help="how many tokens to encode, at most (default: 1e6)"
    )
    parser.add_argument(
        "--codes-only",
        action="store_true",
        help="skip what only the report needs, and what needs the model: promoted tokens, and pictures of images",
    )
    add_request(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Writes the codes, and returns where they are."""
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.devices import hosts
    from bsf_jax.encoding.extras import save_extras
    from bsf_jax.encoding.request import open_requested
    from bsf_jax.encoding.write import write_codes
    from bsf_jax.jobs.workdir import workdir_around

    dictionary = load_dictionary(arguments.dictionary)
    request = request_in(arguments)
    split = open_requested({arguments.dictionary: dictionary}, request, arguments.tokens)
    codes = write_codes(dictionary, split, arguments.out, arguments.tokens, workdir_around(arguments.dictionary))
    if not arguments.codes_only:
        hosts.on_first(lambda: save_extras(codes, dictionary, split.source, request.for_run_of(arguments.dictionary)))
    return {"path": str(codes.folder), "tokens": codes.header["tokens"], "shards": codes.header["shards"]}


def format_result(result: dict[str, Any]) -> str:
    """Returns the line that is printed without --json."""
    return f"{result['path']} holds the codes of {result['tokens']:,} tokens."
