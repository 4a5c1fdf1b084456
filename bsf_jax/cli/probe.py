"""`bsf probe`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import add_model, cell, count_from, refuse, request_in, table
from bsf_jax.errors import BsfError


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("probe", help="compare probes for labelled spans, or score text with a saved one")
    parser.add_argument("dictionary", help="an export or its workdir; for --score, a saved probe")
    doing = parser.add_mutually_exclusive_group(required=True)
    doing.add_argument("--labels", nargs="+", help="files of spans, sentences or statements")
    doing.add_argument("--score", metavar="ANSWER", help="text to score, token by token")
    parser.add_argument(
        "--positive", metavar="WORD", help="the label to detect; by default, 'not supported', or else 1, true or yes"
    )
    parser.add_argument("--prompt", help="what the text to score answers")
    parser.add_argument("--sae", help="an SAE of the same layer, whose latents join the comparison")
    parser.add_argument("--units", type=count_from(1, 64), default=4, help="each sparse probe's budget (default: 4)")
    parser.add_argument(
        "--group-by", metavar="FIELD", help="records that share this field stay on one side of the split"
    )
    parser.add_argument("--last-token", action="store_true", help="count only each span's last unmasked token")
    parser.add_argument("--seed", type=count_from(0, 2**32), default=0, help="of the split (default: 0)")
    parser.add_argument("--out", help="a folder to save the probe and the comparison in")
    add_model(parser)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)
    return _fit(arguments) if arguments.labels else _score(arguments)


def _fit(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.analysis.probing.probe import check_free
    from bsf_jax.formats.labels import read_labels

    if arguments.out:
        check_free(arguments.out)
    labelled = read_labels(arguments.labels, arguments.group_by, arguments.positive)
    dictionary = load_dictionary(arguments.dictionary)
    sae = load_dictionary(arguments.sae) if arguments.sae else None
    if sae and (
        sae.frames.shape[1:] != (1, dictionary.frames.shape[2])
        or (dictionary.site and not (sae.site and sae.site.matches(dictionary.site)))
    ):
        raise BsfError(f"--sae must be an SAE of the same activations as {dictionary}, and it is {sae}.")

    from bsf_jax.encoding.request import model_of
    from bsf_jax.evaluation.probing import fit_probes

    model = model_of(dictionary.site, request_in(arguments))
    probe = fit_probes(dictionary, model, labelled, sae, arguments.units, arguments.last_token, arguments.seed)
    if arguments.out:
        probe.save(arguments.out)
    return {key: value for key, value in probe.comparison.items() if key not in ("answers", "examples")}


def _score(arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import load_probe
    from bsf_jax.encoding.request import model_of
    from bsf_jax.evaluation.probing import score_answers
    from bsf_jax.formats.labels import Answer

    if not arguments.score.strip():
        raise BsfError("The text to score is empty.")
    if arguments.positive is not None:
        raise BsfError("--positive goes with --labels. A saved probe detects the label that it was fitted for.")
    probe = load_probe(arguments.dictionary)
    before = [{"role": "user", "content": arguments.prompt}] if arguments.prompt else []
    answer = Answer(before, arguments.score, [], "", "The text")
    (scored,) = score_answers(probe, model_of(probe.dictionary.site, request_in(arguments)), [answer])
    last_token = probe.comparison.get("last_token", False)
    return scored | {"positive": probe.positive, "negative": probe.negative, "last_token": last_token}


def format_result(result: dict[str, Any]) -> str:
    if "tokens" in result:
        return _describe_scores(result)
    tasks = result["tasks"]
    rows = [
        [
            name,
            *(
                "{:.3f} ({:.3f} to {:.3f})".format(task["auroc"][name], *task["intervals"][name])
                if name in task["auroc"]
                else ""
                for task in tasks.values()
            ),
        ]
        for name in result["auroc"]
    ]
    parts = [table([f"AUROC for {result['positive']!r}, with {result['units']} units", *tasks], rows)]
    return "\n\n".join([*parts, *(_describe_task(name, task) for name, task in tasks.items()), *result["skipped"]])


def _describe_scores(result: dict[str, Any]) -> str:
    headings = {
        "all_tokens": f"Chance of {result['positive']!r}",
        "claims_only": f"The same, if it is either that or {result['negative']!r}",
    }
    tasks = [task for task in headings if task in result]
    rows = [
        [repr(token), *(cell(result[task][i], ".2f") or "masked" for task in tasks)]
        for i, token in enumerate(result["tokens"])
    ]
    lines = [table(["Token", *(headings[task] for task in tasks)], rows)]
    if result["last_token"]:
        lines.append("The probe was fitted on last tokens. Read the last one of a claim that is not masked.")
    return "\n".join(lines)


def _describe_task(name: str, task: dict[str, Any]) -> str:
    def shares(values: list[float]) -> str:
        return " ".join(f"{value:.0%}" for value in values)

    latching, styles = task["latching"], {"degrees": ".1f", "epsilon": ".3f", "q": ".2f", "advantage": ".0f"}
    rows = [
        [
            str(row["block"]),
            *(cell(row[key], style) for key, style in styles.items()),
            shares(row["weight_by_axis"]),
            shares(row["energy_by_axis"]),
        ]
        for row in latching["blocks"]
    ]
    lines = [
        table(
            [
                f"Block, for {name}",
                "Tilt in degrees",
                "Epsilon",
                "q",
                "1/(q epsilon)",
                "Weight by axis",
                "Energy by axis",
            ],
            rows,
        )
    ]
    if latching["directions"]:
        lines.append(
            "Dominant directions alone: {dominant:.3f}. The others alone: {others:.3f}.".format(
                **latching["directions"]
            )
        )
    if "tilts" in latching:
        lines.append(
            "The tilts of {blocks} blocks have a median cosine of {median_cosine_in_block:.2f} with their parts of the "
            "global difference. As one direction they give {assembled_auroc:.3f}.".format(**latching["tilts"])
        )
    lines += [
        f"{file}: group_lasso {of['group_lasso']:.3f}, dense {of['dense']:.3f}"
        if of
        else f"{file}: no AUROC, since its test tokens lack a class"
        for file, of in task["subsets"].items()
    ]
    return "\n".join(lines)
