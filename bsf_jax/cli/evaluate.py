"""`bsf eval`: compares dictionaries on the same held-out tokens."""

import argparse
import dataclasses
import functools
from pathlib import PurePath
from typing import Any

from bsf_jax.cli import eval_tables, studies
from bsf_jax.cli.arguments import add_count, add_request, request_in, share
from bsf_jax.cli.label_flags import add_label_flags, label_flags_given, label_options_in
from bsf_jax.errors import BsfError

format_result = eval_tables.format_evaluation
_LABELS_TEXT_FLAG = "--labels-text-field"  # beside --text, --text-field is for those files


def add_parsers(commands: Any) -> None:
    """Declares the command and its flags."""
    parser = commands.add_parser("eval", help="measure dictionaries side by side, on the same held-out tokens")
    parser.add_argument(
        "dictionaries",
        nargs="+",
        help="exports, workdirs, sweeps, folders of codes, other tools' folders, or Hub repositories",
    )
    add_request(parser)
    add_count(parser, "--tokens", 2**17, "the most tokens to evaluate on", least=2, most=2**32)
    spliced = "how many tokens to use for the spliced loss, which runs the language model; 0 skips it"
    add_count(parser, "--splice-tokens", 2**13, spliced, least=0, most=2**32)
    parser.add_argument(
        "--refit", action="store_true", help="also measure each dictionary with its codes refitted by least squares"
    )
    parser.add_argument(
        "--distortion", type=share, default=0.1, help="the FVU at which description lengths are given (default: 0.1)"
    )
    add_count(parser, "--batch-size", 1024, "how many tokens to encode at once")
    _add_measures(parser.add_argument_group("more measures, of what the units (blocks or latents) are good for"))
    add_label_flags(parser, _LABELS_TEXT_FLAG)
    parser.set_defaults(text_field=None)  # so that it is known whether it was given


def _add_measures(group: Any) -> None:
    group.add_argument(
        "--agreement", action="store_true", help="how far each dictionary has found the same blocks as the next one"
    )
    group.add_argument(
        "--members",
        action="store_true",
        help="how well a few units tell apart the members of word families, and how many units share each family",
    )
    group.add_argument(
        "--family",
        nargs="+",
        default=[],
        help="the families for --members: built-in ones such as months, or files with a member on each line "
        "(default: all built-in ones)",
    )
    group.add_argument(
        "--labels", nargs="+", default=[], metavar="FILE", help="how well a few units predict each file's labels"
    )
    group.add_argument(
        "--interpretability",
        action="store_true",
        help="how predictable a unit's firing is from examples, and whether similar units lie together; "
        "this downloads a small embedding model, and needs PyTorch",
    )
    studies.add_embedder(group)
    add_count(group, "--units", 4, "how many units --members and --labels read", most=16)
    add_count(group, "--count", 100, "how many units --interpretability scores")
    encoded = "how many tokens to encode for --members and --interpretability, for a dictionary with no saved codes"
    add_count(group, "--encode-tokens", 10**6, encoded, most=2**32)
    add_count(group, "--seed", 0, "decides which documents these hold out", least=0, most=2**32)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.encoding.request import Request
    from bsf_jax.evaluation.measures import evaluate_with_measures
    from bsf_jax.evaluation.sweeps import evaluate_sweeps, is_sweep

    evaluate = functools.partial(
        evaluate_with_measures,
        request=dataclasses.replace(request_in(arguments), text_field=arguments.text_field or Request.text_field),
        measures=_measures_in(arguments),
        tokens=arguments.tokens,
        splice_tokens=arguments.splice_tokens,
        refit=arguments.refit,
        distortion=arguments.distortion,
        batch_size=arguments.batch_size,
    )
    if any(is_sweep(name) for name in arguments.dictionaries):
        return evaluate_sweeps(arguments.dictionaries, evaluate)
    return evaluate({name: load_dictionary(name) for name in arguments.dictionaries})


def _measures_in(arguments: argparse.Namespace) -> Any:
    """Reads all that the flags name, so that a bad file is refused before any long work."""
    from bsf_jax.analysis import FAMILIES, load_family
    from bsf_jax.evaluation.measures import Measures

    if arguments.embedder and not arguments.interpretability:
        raise BsfError("--embedder goes with --interpretability.")
    if not arguments.labels and (given := label_flags_given(arguments, _LABELS_TEXT_FLAG)):
        raise BsfError(f"{given[0]} goes with --labels.")
    names = arguments.family or (FAMILIES if arguments.members else [])
    families = [load_family(name) for name in dict.fromkeys(names)]
    if len({family.name for family in families}) < len(families):
        raise BsfError("Two of the families in --family have the same name. Rename one of the files.")
    return Measures(
        agreement=arguments.agreement,
        families=families,
        labels=_tasks_in(arguments),
        reading=arguments.reading,
        embed=studies.embedder_in(arguments) if arguments.interpretability else None,
        units=arguments.units,
        scored_units=arguments.count,
        encode_tokens=arguments.encode_tokens,
        seed=arguments.seed,
    )


def _tasks_in(arguments: argparse.Namespace) -> dict[str, Any]:
    """Reads each file of labels as a task. A task is named after its file, with the folders only if they are needed."""
    from bsf_jax.readers.labels import read_labels

    paths = arguments.labels
    stems = [PurePath(path).name.partition(".")[0] for path in paths]
    names = stems if len(set(stems)) == len(paths) else paths
    # The table gives only AUROCs, which are the same whichever of two classes is positive.
    options: dict[str, Any] = label_options_in(arguments) | {"names_its_positive": False}
    if not arguments.text:
        options["text_field"] = options["text_field"] or arguments.text_field
    try:
        return {name: read_labels([path], **options) for name, path in zip(names, paths, strict=True)}
    except BsfError as error:
        if arguments.text or arguments.labels_text_field:
            raise BsfError(str(error).replace("--text-field", _LABELS_TEXT_FLAG)) from None
        raise
