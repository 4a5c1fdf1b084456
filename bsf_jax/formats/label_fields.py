"""Finds which field of a file holds the text, and which holds the label. Where that is not clear, it asks."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bsf_jax.errors import BsfError
from bsf_jax.formats.label_words import NO_LABEL, as_word
from bsf_jax.formats.records import key_in

ANSWER_FIELDS = ("answer", "response", "output", "completion")  # a text of these names may have a prompt
TEXT_FIELDS = ("statement", "text", "sentence")
_LABEL_FIELDS = ("label", "labels", "spans", "class", "target")
_BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx)|index|#|split|unnamed: \d+|__index_level_\d+__")
_FEWEST_WORDS_OF_PROSE = 3

Columns = Mapping[str, Sequence[Any]]  # each field's values that are not null or empty


def columns_of(records: Sequence[Mapping[str, Any]]) -> Columns:
    """Returns each field's values, without those that are null or empty."""
    columns: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items():
            values = columns.setdefault(name, [])
            if value not in (None, ""):
                values.append(value)
    return columns


def find_text_field(columns: Columns, label_field: str | None, path: Path) -> str:
    """Returns the field with a usual name for text, or else the only one that looks like text."""
    free = {name: values for name, values in columns.items() if name != label_field}
    if key := key_in(free, *TEXT_FIELDS):
        return key
    answer = key_in(free, *ANSWER_FIELDS)
    if answer and key_in(free, *_LABEL_FIELDS):  # with no other label, as in `question,answer`, it may be the label
        return answer
    candidates = [
        name
        for name, values in free.items()
        if not _is_bookkeeping(name) and name.strip().lower() not in _LABEL_FIELDS and _is_words(values)
    ]
    prose = [name for name in candidates if _is_prose(columns[name])]
    varied = [name for name in prose or candidates if _is_mostly_distinct(columns[name])]
    for names in (candidates, prose, varied):
        if len(names) == 1:
            return names[0]
    raise _unclear(path, columns, "text")


def find_label_field(columns: Columns, text_field: str, group_by: str | None, positive: str | None, path: Path) -> str:
    """Returns the field with a usual name for labels, or else the only one left, or the only one with `positive`."""
    free = {name: values for name, values in columns.items() if name != text_field}
    if key := key_in(free, "label"):
        return key
    usual = [name for name in free if name.strip().lower() in _LABEL_FIELDS]
    candidates = [
        name
        for name, values in free.items()
        if not _is_bookkeeping(name) and not key_in([name], "prompt", "input") and len(set(map(as_word, values))) > 1
    ]
    with_positive = [name for name in candidates if positive and as_word(positive) in map(as_word, columns[name])]
    not_groups = [name for name in candidates if name != group_by]
    for names in (usual, candidates, not_groups, with_positive):
        if len(names) == 1:
            return names[0]
    raise _unclear(path, columns, "label")


def check_has_header(columns: Columns, path: Path) -> None:
    """Raises a `BsfError` if a table's first row is data: a column's name is a number, or is among its values."""
    for name, values in columns.items():
        is_number = re.fullmatch(r"-?\d+([.,]\d+)?", name)
        if is_number or (as_word(name) not in NO_LABEL and name in values):
            raise BsfError(
                f"{path} seems to have no header, since a column is named {name!r}. "
                "Add a first line with names, such as text,label. Or confirm the names with --label-field."
            )


def _unclear(path: Path, columns: Columns, what: str) -> BsfError:
    fields = ", ".join(repr(name) if values else f"{name!r} (always empty)" for name, values in columns.items())
    return BsfError(
        f"{path} has the fields {fields}. It is not clear which is the {what}: name it with --{what}-field."
    )


def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name.strip().lower()))


def _is_words(values: Sequence[Any]) -> bool:
    with_letters = sum(isinstance(value, str) and any(map(str.isalpha, value)) for value in values)
    return with_letters > len(values) / 2


def _is_prose(values: Sequence[Any]) -> bool:
    return bool(values) and statistics.median(len(str(value).split()) for value in values) >= _FEWEST_WORDS_OF_PROSE


def _is_mostly_distinct(values: Sequence[Any]) -> bool:
    return len(set(map(str, values))) > len(values) / 2
