"""`bsf cluster`."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import refuse, table
from bsf_jax.errors import BsfError


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("cluster", help="measure how far blocks of one domain lie together, and map them")
    parser.add_argument("codes", nargs="+", help="folders from `bsf encode`")
    parser.add_argument("--labels", choices=("documents", "judge"), default="documents", help="whose domains to use")
    parser.add_argument("--field", default="domain", help="the documents' field that holds theirs (default: domain)")
    parser.add_argument("--figure", type=studies.png_path, metavar="FILE.png", help="draw the maps, and the training")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.analysis import load_codes, map_blocks
    from bsf_jax.analysis.domains import cluster, document_domains, judged_domains
    from bsf_jax.encoding.neighbours import nearest_blocks

    found, maps = {}, {}
    for path in arguments.codes:
        encoded, described = load_codes(path), studies.saved(path, studies.DESCRIPTIONS)
        if arguments.labels == "judge" and not described:
            raise BsfError(f"{path} has no descriptions. Run `bsf describe` first.")
        is_judged = arguments.labels == "judge"
        labels = judged_domains(encoded, described) if is_judged else document_domains(encoded, arguments.field)
        found[path] = cluster(encoded, labels, nearest_blocks)
        if arguments.figure:
            maps[path] = map_blocks(encoded.dictionary), labels
    if arguments.figure:
        from bsf_jax.report.figures import domains_figure

        studies.save_figure(domains_figure(found, maps), arguments.figure)
    return {"labels": "model-labelled" if arguments.labels == "judge" else "documents", "codes": found}


def format_result(result: dict[str, Any]) -> str:
    rows = [
        [
            *(
                path,
                f"{row['labelled']:,}",
                f"{row['agreement']:.1%}",
                f"{row['chance']:.1%}",
                f"{row['enrichment']:.2f}",
            ),
            "{:.2f} to {:.2f}".format(*row["shuffled"]),
            " ".join(f"{value:.2f}" for _, value in row["over_training"]),
        ]
        for path, row in result["codes"].items()
    ]
    header = "Codes", "Labelled", "Same domain", "Chance", "Enrichment", "Shuffled", "Over training"
    return f"{table(header, rows)}\nDomains: {result['labels']}."
