"""`bsf compare`: finds which blocks of one dictionary another has found too."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_count, add_request, request_in
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import legend, table

_MEANINGS = {
    "Best match": "For each block of the first dictionary, the block of the second that overlaps it most.",
    "Second best": "The control: how near a block comes to one that is not its counterpart.",
}
_FIGURES = {
    "Overlap": "The mean squared cosine of two blocks' principal angles. It is 1 for the same subspace.",
    "Direction 1": "Direction n is the n-th principal angle's squared cosine: how well that direction is matched.",
    "Shared firing": "Of the tokens on which either block fires, the share on which both do.",
}


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser("compare", help="find which blocks two dictionaries share, such as two seeds of a run")
    parser.add_argument("first", help="the dictionary whose blocks are looked for: an export, a workdir or its codes")
    parser.add_argument("second", help="the dictionary in which they are looked for; it must read the same activations")
    parser.add_argument("--out", metavar="FILE.csv", help="also save a table with a row for each block of the first")
    add_count(parser, "--tokens", 2**17, "how many tokens to measure shared firing on; 0 skips it", least=0, most=2**32)
    add_request(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.analysis.measures.agreement import CLEAR_MARGIN
    from bsf_jax.evaluation.agreement import compare_pairs

    if arguments.out and not arguments.out.lower().endswith(".csv"):
        raise BsfError(f"--out must end in .csv, and it is {arguments.out}.")
    pair = (arguments.first, arguments.second)
    dictionaries = {name: load_dictionary(name) for name in pair}
    (agreement,) = compare_pairs(dictionaries, [pair], request_in(arguments), arguments.tokens)
    if arguments.out:
        agreement.save_table(arguments.out)
    about = {"first": arguments.first, "second": arguments.second, "table": arguments.out, "clear_margin": CLEAR_MARGIN}
    return about | agreement.summary()


def format_result(result: dict[str, Any]) -> str:
    """Returns the means over blocks, as a table with a legend."""
    figures = [("Overlap", result["overlap"], result["second_overlap"])]
    if len(result["squared_cosines"]) > 1:
        angles = zip(result["squared_cosines"], result["second_squared_cosines"], strict=True)
        figures += [(f"Direction {number}", *pair) for number, pair in enumerate(angles, start=1)]
    if result["second_shared_firing"] is not None:
        figures.append(("Shared firing", result["shared_firing"], result["second_shared_firing"]))
    rows = [[label, f"{best:.3f}", f"{second:.3f}", f"{best - second:.3f}"] for label, best, second in figures]
    lines = [
        table([f"Mean of {result['blocks']:,} blocks", "Best match", "Second best", "Difference"], rows),
        legend(_MEANINGS | {label: _FIGURES[label] for label, *_ in figures if label in _FIGURES}),
        "",
        f"{result['come_back']:.1%} of the blocks of {result['first']} come back in {result['second']}: their best "
        f"overlap is at least {result['clear_margin']} above their second best.",
    ]
    if result["table"]:
        lines.append(f"{result['table']} has a row for each block.")
    return "\n".join(lines)
