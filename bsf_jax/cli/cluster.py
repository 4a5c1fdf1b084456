"""`bsf cluster`: measures whether blocks of one domain, such as law or sport, lie near each other."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import CLUSTERING, Column, explained_table

_OVER_TRAINING = "The enrichment of each of the run's snapshots, earliest first, and then of the final dictionary."


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser("cluster", help="measure whether blocks of one domain lie together, and map them")
    parser.add_argument("codes", nargs="+", help="folders from `bsf encode`")
    parser.add_argument(
        "--labels",
        choices=("documents", "embedding", "judge"),
        default="documents",
        help="where a block's domain comes from: the documents in which it fires most, an embedding model that reads "
        "the words on which it fires, or what `bsf describe` saved (default: documents)",
    )
    parser.add_argument("--field", default="domain", help="the field that holds a document's domain (default: domain)")
    studies.add_embedder(parser)
    parser.add_argument("--figure", type=studies.png_path, metavar="FILE.png", help="also draw a map of the blocks")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    from bsf_jax.analysis import cluster, document_domains, label_domains, load_codes, map_blocks
    from bsf_jax.analysis.measures.domains import judged_domains
    from bsf_jax.encoding.device import fastest_device

    if arguments.embedder and arguments.labels != "embedding":
        raise BsfError("--embedder goes with --labels embedding.")
    embed = studies.embedder_in(arguments) if arguments.labels == "embedding" else None
    found = {}
    maps = {}
    for path in arguments.codes:
        encoded = load_codes(path)
        if arguments.labels == "documents":
            domains = document_domains(encoded, arguments.field)
        elif embed:
            domains = judged_domains(encoded, {"blocks": label_domains(encoded, embed)})
        elif descriptions := studies.saved(path, studies.DESCRIPTIONS):
            domains = judged_domains(encoded, descriptions)
        else:
            raise BsfError(f"{path} has no descriptions. Run `bsf describe` first.")
        found[path] = cluster(encoded, domains, fastest_device())
        if arguments.figure:
            maps[path] = (map_blocks(encoded.dictionary), domains)
    if arguments.figure:
        from bsf_jax.report.figures import domains_figure

        studies.save_figure(domains_figure(found, maps), arguments.figure)
    return {"labels": "documents" if arguments.labels == "documents" else "model-labelled", "codes": found}


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as a table with a legend."""
    columns = {"codes": Column("Codes"), **CLUSTERING, "history": Column("Over training", "{}", _OVER_TRAINING)}
    rows = [
        row | {"codes": path, "history": " ".join(f"{enrichment:.2f}" for _, enrichment in row["over_training"])}
        for path, row in result["codes"].items()
    ]
    source = "those of the documents" if result["labels"] == "documents" else result["labels"]
    return f"{explained_table(rows, columns)}\n\nThe domains are {source}."
