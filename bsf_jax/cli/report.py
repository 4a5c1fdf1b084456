"""`bsf report`: writes one HTML page in which to explore a dictionary."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model


def add_parsers(commands: Any) -> None:
    """Adds the command and its options."""
    parser = commands.add_parser("report", help="write one HTML page in which to explore a dictionary")
    parser.add_argument("codes", help="a folder that `bsf encode` wrote")
    parser.add_argument("--out", help="the HTML file to write (default: report.html in the folder of the codes)")
    parser.add_argument("--baseline", metavar="CODES", help="an SAE's codes, whose results are shown for comparison")
    parser.add_argument(
        "--compare",
        metavar="DICTIONARY",
        help="a second dictionary, such as one from another seed; each block shows how well it comes back there",
    )
    parser.add_argument("--probe", help="a folder that `bsf probe --out` wrote; the report gets a tab for that probe")
    passages = parser.add_mutually_exclusive_group()
    passages.add_argument(
        "--quoted-share",
        type=float,
        default=0.25,
        metavar="SHARE",
        help="the largest share of the text or images that the page's passages may cover, up to 1 (default: 0.25)",
    )
    passages.add_argument(
        "--no-passages",
        dest="quoted_share",
        action="store_const",
        const=0.0,
        help="leave out all passages, phrases and pictures; the page still lists single words",
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Writes the report, and returns where it is."""
    from bsf_jax.analysis import load_dictionary, load_probe
    from bsf_jax.formats.paths import to_path
    from bsf_jax.report.page import write_report

    probe = load_probe(arguments.probe) if arguments.probe else None
    compare = load_dictionary(arguments.compare) if arguments.compare else None
    out = arguments.out or to_path(arguments.codes) / "report.html"
    load_model = studies.model_loader(arguments)
    encoded = studies.open_codes(arguments.codes, load_model)
    baseline = studies.open_codes(arguments.baseline, load_model) if arguments.baseline else None
    write_report(
        out,
        encoded,
        baseline,
        studies.saved(arguments.codes, studies.DESCRIPTIONS),
        probe,
        compare,
        baseline_descriptions=studies.saved(arguments.baseline, studies.DESCRIPTIONS) if baseline else None,
        quoted_share=arguments.quoted_share,
    )
    return {"path": str(out), "quoted_share": arguments.quoted_share}


def format_result(result: dict[str, Any]) -> str:
    """Returns the line that is printed without --json."""
    share = result["quoted_share"]
    holds = f"passages from at most {100 * share:g}% of the corpus" if share else "no passages"
    return f"Open {result['path']} in a browser. It holds {holds}, and a list of the corpus's words."
