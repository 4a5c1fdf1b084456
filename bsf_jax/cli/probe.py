"""`bsf probe`: fits probes for a labelled concept, or scores a text with a saved probe."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model, count_from, request_in
from bsf_jax.cli.label_flags import add_label_flags, label_flags_given, label_options_in
from bsf_jax.errors import BsfError

_ONLY_SAVED = ("answers", "examples", "picture")  # too long to print


def add_parsers(commands: Any) -> None:
    """Adds `bsf probe` and its flags."""
    parser = commands.add_parser("probe", help="find the blocks that predict your labels, or score text with a probe")
    parser.add_argument("dictionary", help="A dictionary, or the workdir of its run. With --score: a saved probe.")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--labels", nargs="+", metavar="FILE", help="Labelled text: CSV, TSV, JSON Lines or Parquet.")
    job.add_argument("--score", metavar="TEXT", help="Score this text with a saved probe, token by token.")
    parser.add_argument("--prompt", metavar="TEXT", help="With --score: the question that the text answers.")

    add_label_flags(parser, "--text-field")
    parser.add_argument("--sae", help="An SAE of the same activations, whose latents get a probe too.")
    parser.add_argument(
        "--units", type=count_from(1, 64), default=4, help="How many blocks or latents a probe may read. Default: 4."
    )
    parser.add_argument(
        "--seed", type=count_from(0, 2**32), default=0, help="Decides which documents are held out. Default: 0."
    )
    parser.add_argument("--out", metavar="DIR", help="Save the probe, all results and a picture in this folder.")
    parser.add_argument("--figure", type=studies.png_path, metavar="FILE.png", help="Draw the results in this file.")
    add_model(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns what `--json` prints."""
    return _fit(arguments) if arguments.labels else _score(arguments)


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as tables."""
    from bsf_jax.cli import probe_tables

    if "labels" in result:
        return probe_tables.format_comparison(result)
    return probe_tables.format_scores(result)


def _fit(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.analysis.probing.probe import FIGURE, check_free
    from bsf_jax.formats.paths import to_path
    from bsf_jax.readers.labels import read_labels

    if arguments.prompt is not None:
        raise BsfError("--prompt goes with --score. For a file of labels, name the prompts' field with --prompt-field.")
    if arguments.out:
        check_free(arguments.out)
    labelled = read_labels(arguments.labels, **label_options_in(arguments))
    dictionary = load_dictionary(arguments.dictionary)
    sae = load_dictionary(arguments.sae) if arguments.sae else None
    if sae and not _is_sae_of_same_activations(sae, dictionary):
        raise BsfError(f"--sae must be an SAE of the same activations as {dictionary}, and it is {sae}.")

    from bsf_jax.encoding.request import model_of
    from bsf_jax.probing.from_text import fit_probes
    from bsf_jax.report.probe_figure import probe_figure

    model = model_of(dictionary.site, request_in(arguments))
    probe = fit_probes(dictionary, model, labelled, sae, arguments.units, arguments.reading, arguments.seed)
    figures = [arguments.figure] if arguments.figure else []
    if arguments.out:
        probe.save(arguments.out)
        figures.append(str(to_path(arguments.out) / FIGURE))
    for path in figures:
        studies.save_figure(probe_figure(probe.comparison), path)
    result = {key: value for key, value in probe.comparison.items() if key not in _ONLY_SAVED}
    return result | {"figure": figures[0] if figures else None}


def _is_sae_of_same_activations(sae: Any, dictionary: Any) -> bool:
    if not sae.rule.is_sae or sae.frames.shape[2] != dictionary.frames.shape[2]:
        return False
    return not dictionary.site or bool(sae.site and sae.site.matches(dictionary.site))


def _score(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import load_probe
    from bsf_jax.encoding.request import model_of
    from bsf_jax.probing.from_text import score_answer
    from bsf_jax.readers.labels import Answer, as_prompt

    if not arguments.score.strip():
        raise BsfError("The text to score is empty.")
    given = label_flags_given(arguments, "--text-field")
    given += [f"--{name}" for name in ("sae", "out", "figure") if getattr(arguments, name) is not None]
    if given:
        raise BsfError(f"{given[0]} goes with --labels. A saved probe is used as it was fitted.")
    probe = load_probe(arguments.dictionary)
    answer = Answer(as_prompt(arguments.prompt), arguments.score, spans=[], group="", origin="The text")
    result = score_answer(probe, model_of(probe.dictionary.site, request_in(arguments)), answer)
    result |= {"kind": probe.kind, "last_token": probe.comparison.get("last_token", False), "pooled": probe.is_pooled}
    if probe.kind == "two_classes":
        return result | {"positive": probe.positive, "negative": probe.negative}
    return result | {"classes": probe.classes, "label": probe.comparison.get("label", "label")}
