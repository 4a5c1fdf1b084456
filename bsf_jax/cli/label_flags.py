"""The flags that say how to read files of labels. `bsf probe` and `bsf eval` share them."""

import argparse
from typing import Any

# Each flag's name is also that of an argument of `read_labels`.
_FLAGS: dict[str, dict[str, Any]] = {
    "label_field": {"metavar": "FIELD", "help": "The column with the labels, if its name is not a usual one."},
    "prompt_field": {
        "metavar": "FIELD",
        "nargs": "+",
        "help": "The column or columns with the prompt that the text answers, or '' for none. "
        "Default: prompt, question, instruction or input.",
    },
    "group_by": {
        "metavar": "FIELD",
        "help": "Never divide rows with the same value in this column between training and test.",
    },
    "positive": {
        "metavar": "WORD",
        "help": "Detect this label, against all others. Default: 'not supported', or 1, true, yes or positive.",
    },
    "label_type": {"choices": ["classes", "number"], "help": "Whether labels such as 1 to 5 are classes or a number."},
    "decimal_mark": {"choices": [".", ","], "metavar": "MARK", "help": "A full stop or a comma, to read 1.200 by."},
    "no_label": {
        "metavar": "WORD",
        "nargs": "+",
        "help": "The labels that stand for a missing one, or '' for none. Default: NA, null, unknown and the like.",
    },
}
_READINGS = (
    ("--each-token", "each_token", "Every token of a labelled text or span. The default for two-class spans."),
    ("--last-token", "last_token", "Only its last token. The default for whole texts of two classes."),
    ("--pool", "pooled", "The whole of it, with each block's strongest code. The default for other labels."),
)


def add_label_flags(parser: argparse.ArgumentParser, text_flag: str) -> None:
    """Adds the flags. `text_flag` names the one for the text's column, since a command may read other text too."""
    group = parser.add_argument_group("reading the labels")
    explanation = "The column with the labelled text, if its name is not a usual one."
    group.add_argument(text_flag, dest="labels_text_field", metavar="FIELD", help=explanation)
    for name, options in _FLAGS.items():
        group.add_argument(_flag(name), **options)
    readings = parser.add_argument_group("what counts as an example").add_mutually_exclusive_group()
    for flag, name, explanation in _READINGS:
        readings.add_argument(flag, dest="reading", action="store_const", const=name, help=explanation)


def label_options_in(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments for `read_labels`."""
    return {"text_field": arguments.labels_text_field} | {name: getattr(arguments, name) for name in _FLAGS}


def label_flags_given(arguments: argparse.Namespace, text_flag: str) -> list[str]:
    """Returns the flags that were given, which mean nothing without `--labels`."""
    given = [_flag(name) for name in _FLAGS if getattr(arguments, name) is not None]
    given += [flag for flag, name, _ in _READINGS if arguments.reading == name]
    return given if arguments.labels_text_field is None else [text_flag, *given]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
