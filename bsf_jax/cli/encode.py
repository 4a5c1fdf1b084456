"""`bsf encode`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_request, count_from, refuse, request_in


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    summary = "write a dictionary's sparse codes, for analysis"
    parser = commands.add_parser(
        "encode", help=summary, description=f"Run the same command again to resume: {summary}."
    )
    parser.add_argument("dictionary", help="an export or its workdir, another tool's folder, or a Hub repository")
    parser.add_argument("--out", required=True, help="the folder for the codes")
    parser.add_argument("--tokens", type=count_from(1, 2**32), default=10**6, help="the most to encode (default: 1e6)")
    add_request(parser)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.analysis import load_dictionary
    from bsf_jax.encoding.request import open_requested
    from bsf_jax.encoding.write import write_codes
    from bsf_jax.jobs.workdir import workdir_around

    dictionary = load_dictionary(arguments.dictionary)
    split = open_requested({arguments.dictionary: dictionary}, request_in(arguments), arguments.tokens)
    codes = write_codes(dictionary, split, arguments.out, arguments.tokens, workdir_around(arguments.dictionary))
    return {"path": str(codes.folder), "tokens": codes.header["tokens"], "shards": codes.header["shards"]}


def format_result(result: dict[str, Any]) -> str:
    return f"{result['path']} holds the codes of {result['tokens']:,} tokens."
