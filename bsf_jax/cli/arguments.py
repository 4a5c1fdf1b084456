"""What several commands share: a config with its overrides, and the types of flags."""

import argparse
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

from bsf_jax.config import FIELDS, default_name, parse_count, shipped_configs
from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
PREFIX = "--config."


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds `--config`."""
    names = ", ".join(shipped_configs())
    explanation = (
        f"The config: a Python file, or one of {names}. Change a field with a flag such as {PREFIX}model.k=8. "
        "Default: recommended, or base if a flag sets model.kind or model.adaptive."
    )
    parser.add_argument("--config", default="", help=explanation)


def say_default_config(name_or_file: str, keys: Iterable[str]) -> None:
    """Says so if the settings with these keys have made `base` the config of a command that names none."""
    if not name_or_file and default_name(keys) == "base":
        _log.info("The config is base, since model.kind or model.adaptive is set. To change that, give --config.")


def add_fields(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds a flag for each of these fields of the config's `data` section."""
    for name in names:
        field = FIELDS[f"data.{name}"]
        flag = f"--{name.replace('_', '-')}"
        if field.default is False:
            parser.add_argument(flag, action="store_true", help=field.doc)
        else:
            explanation = f"{field.doc} Default: {field.default}." if field.default else field.doc
            kind = type(field.default)
            choices = field.choices or None
            parser.add_argument(flag, default=field.default, type=kind, choices=choices, help=explanation)


def add_request(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say which activations to apply a dictionary to."""
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--data",
        nargs="+",
        default=[],
        help="A store, or files of activations. Default: the data that the dictionary's run used.",
    )
    inputs.add_argument(
        "--text", nargs="+", default=[], help="Files or folders of text, to run through the dictionary's model."
    )
    add_fields(parser, "text_field")
    add_model(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say where a dictionary's model is, and how to run it."""
    parser.add_argument(
        "--model", default="", help="The name or folder of the dictionary's model. Default: the one that it records."
    )
    add_fields(parser, "backend", "trust_remote_code")


def request_in(arguments: argparse.Namespace) -> Any:
    """Returns the `Request` that the flags of `add_request` or `add_model` describe."""
    from bsf_jax.encoding.request import Request

    return Request(**{name: value for name, value in vars(arguments).items() if name in Request.__annotations__})


def overrides_in(extras: list[str], takes_config: bool = True) -> dict[str, str]:
    """Returns the config's fields that the unparsed arguments set, and refuses any other argument.

    >>> overrides_in(["--config.model.k=8", "--config.seed", "3"])
    {'model.k': '8', 'seed': '3'}
    """
    if extras and not takes_config:
        raise BsfError(f"Unexpected arguments: {' '.join(extras)}")
    overrides = {}
    words = iter(extras)
    for word in words:
        if not word.startswith(PREFIX):
            raise BsfError(f"Unexpected argument {word}. Write fields as {PREFIX}model.k=8, and put globs in quotes.")
        key, has_value, value = word.removeprefix(PREFIX).partition("=")
        if not has_value:
            value = next(words, "--")
            if value.startswith("--"):
                raise BsfError(f"{word} needs a value.")
        overrides[key] = value
    return overrides


def count_from(least: int, most: int = 2**20) -> Callable[[str], int]:
    """Returns an argparse type for whole numbers in a range. It takes forms such as 1e6."""

    def count(text: str) -> int:
        if not least <= parse_count(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}")
        return parse_count(text)

    return count


def add_count(parser: Any, flag: str, default: int, help: str, least: int = 1, most: int = 2**20) -> None:
    """Adds a flag for a whole number in a range. Its help ends with its default."""
    parser.add_argument(flag, type=count_from(least, most), default=default, help=f"{help} (default: {default})")


def share(text: str) -> float:
    """Parses a number strictly between 0 and 1, for argparse."""
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must lie between 0 and 1")
    return float(text)


def finite(text: str) -> float:
    """Parses a number that is neither NaN nor infinite, for argparse."""
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def pair(text: str) -> tuple[str, str]:
    """Parses NAME=VALUE, for argparse."""
    key, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"{text} is not of the form NAME=VALUE")
    return key, value
