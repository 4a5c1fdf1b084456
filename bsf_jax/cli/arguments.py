"""What several commands share: a config with its overrides, counts, and plain tables."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from bsf_jax.config import FIELDS, parse_count, shipped_configs
from bsf_jax.errors import BsfError

PREFIX = "--config."


def add_config(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(shipped_configs())
    explanation = f"a Python file, or one of {names}. {PREFIX}a.b=VALUE then overrides a field."
    parser.add_argument("--config", default="base", help=explanation)


def add_fields(parser: argparse.ArgumentParser, *names: str) -> None:
    """Fields of the config's `data` section, as flags."""
    for name in names:
        field, flag = FIELDS[f"data.{name}"], f"--{name.replace('_', '-')}"
        if field.default is False:
            parser.add_argument(flag, action="store_true", help=field.doc)
        else:
            explanation = f"{field.doc} Default: {field.default}." if field.default else field.doc
            kind, choices = type(field.default), field.choices or None
            parser.add_argument(flag, default=field.default, type=kind, choices=choices, help=explanation)


def add_request(parser: argparse.ArgumentParser) -> None:
    """The activations to apply a dictionary to."""
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--data", nargs="+", default=[], help="a store or files; by default, the data of its own run")
    inputs.add_argument("--text", nargs="+", default=[], help="text to run through the dictionary's model")
    add_fields(parser, "text_field")
    add_model(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="the dictionary's model, if it has moved")
    add_fields(parser, "backend", "trust_remote_code")


def request_in(arguments: argparse.Namespace) -> Any:
    from bsf_jax.encoding.request import Request

    return Request(**{name: value for name, value in vars(arguments).items() if name in Request.__annotations__})


def overrides_in(extras: list[str]) -> dict[str, str]:
    overrides, words = {}, iter(extras)
    for word in words:
        if not word.startswith(PREFIX):
            raise BsfError(f"Unexpected argument {word}. Write fields as {PREFIX}model.k=8, and put globs in quotes.")
        key, has_value, value = word.removeprefix(PREFIX).partition("=")
        overrides[key] = value if has_value else next(words, "--")
        if not has_value and overrides[key].startswith("--"):
            raise BsfError(f"{word} needs a value.")
    return overrides


def refuse(extras: list[str]) -> None:
    if extras:
        raise BsfError(f"Unexpected arguments: {' '.join(extras)}")


def count_from(least: int, most: int = 2**20) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= parse_count(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}")
        return parse_count(text)

    return count


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must lie between 0 and 1")
    return float(text)


def finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def pair(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"{text} is not of the form NAME=VALUE")
    return key, value


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *([" ".join(cell.split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def cell(value: object, style: str) -> str:
    return "" if value is None else format(value, style)
