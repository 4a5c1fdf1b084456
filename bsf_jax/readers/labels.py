"""Reads files of labels into texts with labelled spans. A label for a whole text is a span that covers it."""

import collections
import dataclasses
import logging
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.formats.paths import PathLike
from bsf_jax.readers import label_records, label_words, records
from bsf_jax.readers.conversations import Messages
from bsf_jax.readers.finding import find_files
from bsf_jax.readers.label_fields import Fields
from bsf_jax.readers.label_records import Record, Row, Sources
from bsf_jax.readers.label_words import LEFT_OUT, RARE_CLASS, Concept, Meaning, Usage, as_number, as_word

_log = logging.getLogger(__name__)
_GROUP_FIELDS = ("topic", "source_id")
_UNLABELLED = "no label (it is empty, or a word such as NA; --no-label says which words)"
_SUMMARY = re.compile(r"(grand |sub ?)?totals?:?|(sum|average|mean):?")  # the text of a spreadsheet's last row
_FEWEST_ROWS_OF_A_SUM = 10  # of fewer, one may be the sum of the others by chance


class Span(NamedTuple):
    """Characters of a text, from `start` up to but not including `stop`, and their label."""

    start: int
    stop: int
    label: int  # from `Concept.label_of`


@dataclasses.dataclass(frozen=True)
class Answer:
    """A labelled text. It may be a model's answer to a prompt."""

    before: Messages  # the prompt, if there is one
    text: str
    spans: list[Span]
    group: str  # a group is never divided between training and test
    origin: str  # file name and line


@dataclasses.dataclass
class Labelled:
    """All that some files of labels hold."""

    concept: Concept
    field: str  # the name of the labels' field
    has_spans: bool  # labels mark spans inside texts, and not only whole texts
    answers: list[Answer] = dataclasses.field(default_factory=list)
    unplaced: list[str] = dataclasses.field(default_factory=list)  # the origin of each span that is not in its answer
    unannotated: int = 0


class _Entry(NamedTuple):
    row: Row
    before: Messages
    group: str
    path: Path
    line: int


def read_labels(
    patterns: Sequence[PathLike],
    group_by: str | None = None,
    positive: str | None = None,
    *,
    text_field: str | None = None,
    label_field: str | None = None,
    prompt_field: str | Sequence[str] | None = None,
    **meaning: Any,
) -> Labelled:
    """Reads files of labels, and counts what it leaves out.

    Args:
        patterns: Files, globs or folders.
        group_by: The field whose values are the groups. By default it is `topic` or `source_id`, or else each
            prompt or text is a group.
        positive: One label to tell from all others.
        text_field: The field with the text, if its name is not a usual one.
        label_field: The field with the label or the spans, if its name is not a usual one.
        prompt_field: The field or fields with the prompt that the text answers. "" means that there is none.
        **meaning: The other attributes of `Meaning`, such as `label_type`.
    """
    stated = Meaning(positive, **meaning)
    prompt_fields = [prompt_field] if isinstance(prompt_field, str) else prompt_field
    named = Fields(text=text_field, label=label_field, prompt=prompt_fields, group=group_by)
    found = find_files(patterns, lambda path: records.suffix_of(path) in records.SUFFIXES, "labels")
    source_files = [path for path in found if label_records.holds_sources(path)]
    entries: list[_Entry] = []
    for path in found:
        if path not in source_files:
            entries += _LabelFile(path, named).entries(Sources(path, source_files))

    usages = _usages(entries)
    missing = label_words.missing_words(usages, stated)
    usages = {word: usage for word, usage in usages.items() if word not in missing}
    if not usages:
        raise BsfError(f"There is no labelled text in {listed([str(pattern) for pattern in patterns])}.")
    has_spans = not all(entry.row.is_whole for entry in entries)
    field = next(iter(usages.values())).field
    concept = label_words.choose_concept(usages, stated, has_spans)
    labelled = Labelled(concept, "label" if has_spans else field, has_spans)
    _add_answers(entries, labelled, missing)
    return labelled


class _LabelFile:
    """One file, with what the user has said about its fields."""

    def __init__(self, path: Path, named: Fields):
        self._path = path
        try:
            self._records = list(records.read_records(path, named.header_names, fewest_columns=2))
        except records.NoHeader as error:
            raise BsfError(
                f"{error} Name its columns with --text-field and --label-field. If it has no header, add one."
            ) from None
        self._names = _names_in(fields for _, fields in self._records)
        self._named = named.as_spelled_in(self._names, path) if self._records else named

    def entries(self, sources: Sources) -> list[_Entry]:
        """Returns what each record says."""
        if not self._records:
            left_out.report(1, "file", "empty", str(self._path))
            return []
        parsed = [Record(fields, f"{self._path}, line {line}") for line, fields in self._records]
        rows = self._rows_of(parsed, sources)
        _refuse_a_total(rows, parsed)
        prompt_fields = self._prompt_fields(rows)
        entries = []
        for (line, _), record, row in zip(self._records, parsed, rows, strict=True):
            prompt_parts = filter(None, map(record.text, prompt_fields))
            before = row.before or label_records.as_prompt("\n\n".join(prompt_parts))
            entries.append(_Entry(row, before, self._group_of(record, row, before), self._path, line))
        return entries

    def _rows_of(self, parsed: Sequence[Record], sources: Sources) -> list[Row]:
        """Reads each record in the annotated format that it has, or else as a text with its labels."""
        is_named = self._named.text or self._named.label
        annotated = [None if is_named else label_records.read_annotated(record, sources) for record in parsed]
        plain = [record.fields for record, row in zip(parsed, annotated, strict=True) if row is None]
        if not plain:
            return list(filter(None, annotated))
        text_field, label_field = self._named.text_and_label(_names_in(plain), self._path)
        _log.info(f"{self._path.name}: the text is in {text_field!r}, and the labels are in {label_field!r}.")
        has_spans = label_records.holds_spans(fields.get(label_field) for fields in plain)
        return [
            row or label_records.read_fields(record, text_field, label_field, has_spans)
            for record, row in zip(parsed, annotated, strict=True)
        ]

    def _prompt_fields(self, rows: Sequence[Row]) -> Sequence[str]:
        """Returns the prompt's fields, and names the other fields of text, which the model will not read."""
        used = {name.strip().lower() for row in rows for name in row.fields}
        others = [name for name in self._names if name.strip().lower() not in used]
        prompt_fields = self._named.prompt_among(others, self._path)
        if prompt_fields:
            _log.info(f"{self._path.name}: the prompt is in {listed(prompt_fields)}.")
        with_text = {name for _, fields in self._records for name, value in fields.items() if _is_text(value)}
        with_text -= {*prompt_fields, self._named.group}
        unread = [name for name in others if name in with_text and name.strip().lower() not in _GROUP_FIELDS]
        cause = f"the model does not read {listed(unread)} of {self._path.name}. If one is a prompt, add --prompt-field"
        left_out.report(len(unread), "field", cause)
        return prompt_fields

    def _group_of(self, record: Record, row: Row, before: Messages) -> str:
        names = [name for name in _GROUP_FIELDS if name != row.fields[1].strip().lower()]
        given = record.get(self._named.group) if self._named.group else record.get(*names)
        if given not in (None, ""):
            return str(given).strip().lower()
        return before[-1]["content"].strip() if before else row.text


def _names_in(all_fields: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for fields in all_fields for name in fields))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def _refuse_a_total(rows: Sequence[Row], parsed: Sequence[Record]) -> None:
    """Refuses a last row that sums up the others: its text says so, or its label is the sum of theirs."""
    last = rows[-1]
    if not (last.is_whole and last.marks and last.text):  # a row with no text is left out anyway
        return
    for decimal_mark in ".,":
        *others, total = (as_number(row.marks[0].written, decimal_mark) if row.marks else None for row in rows)
        values = [value for value in others if value]
        if total is None:
            continue
        is_sum = len(values) >= _FEWEST_ROWS_OF_A_SUM and total > max(values) and math.isclose(total, sum(values))
        if is_sum or _SUMMARY.fullmatch(last.text.lower()):
            raise BsfError(
                f"{parsed[-1].where}: the last row, {last.text!r:.60}, seems to sum up the others. "
                "Delete it. If it is an example, move it up."
            )


def _usages(entries: Iterable[_Entry]) -> dict[str, Usage]:
    """Returns where and how each label is used."""
    usages: dict[str, Usage] = {}
    for entry in entries:
        if not entry.row.text.strip():
            continue
        for mark in entry.row.marks or ():
            word = as_word(mark.written)
            if word not in usages:
                usages[word] = Usage(f"{entry.path}, line {entry.line}", entry.row.fields[1])
            is_number = isinstance(mark.written, numbers.Number)
            usages[word].spellings[mark.written if is_number else str(mark.written).strip()] += 1
            usages[word].groups.add(entry.group)
    return usages


def _add_answers(entries: Sequence[_Entry], labelled: Labelled, missing: set[str]) -> None:
    """Gives each span its label, and counts what is left out."""
    files_named = collections.Counter(path.name for path in {entry.path for entry in entries})
    moved = []
    with left_out.Counts() as omitted:
        for row, before, group, path, line in entries:
            origin = f"{path.name if files_named[path.name] == 1 else path}:{line}"
            if row.marks is None:
                labelled.unannotated += 1
                omitted.add("row", _UNLABELLED, origin)
                continue
            if not row.text.strip():
                omitted.add("row", "no text", origin)
                continue
            spans = []
            for mark in row.marks:
                word = as_word(mark.written)
                label = labelled.concept.label_of(word)
                if mark.place:
                    spans.append(Span(*mark.place, label))
                if label == LEFT_OUT and word in missing:
                    labelled.unannotated += row.is_whole
                    omitted.add("row" if row.is_whole else "span", _UNLABELLED, origin)
                elif label == LEFT_OUT:
                    omitted.add("row" if row.is_whole else "span", RARE_CLASS, f"{origin} ({mark.written!r:.40})")
                elif not mark.place:
                    labelled.unplaced.append(origin)
                    omitted.add("span", "not in the answer, or there twice with no offset", origin)
                elif mark.is_moved:
                    moved.append(origin)
            if not row.is_whole or spans[0].label != LEFT_OUT:
                labelled.answers.append(Answer(before, row.text, spans, group, origin))
    if moved:
        _log.warning(
            f"Spans whose offsets point at other text than they quote: {len(moved):,}, the first in {moved[0]}. "
            "Each is placed at the nearest copy of its quote."
        )
