"""Reads files of labels into texts with labelled spans. A label for a whole text is a span that covers it."""

import collections
import logging
import math
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.formats.paths import PathLike, names_in
from bsf_jax.readers import label_records, label_words, records
from bsf_jax.readers.conversations import Messages, decoded
from bsf_jax.readers.finding import find_files
from bsf_jax.readers.label_fields import LABEL_FIELDS, TEXT_FIELDS, Fields, find_fields, usual
from bsf_jax.readers.label_records import Mark, Reader, Record
from bsf_jax.readers.label_words import LEFT_OUT, RARE_CLASS, SUMMARY, Concept, Meaning, Usage, as_number, as_word
from bsf_jax.readers.opening import suffix_of

_log = logging.getLogger(__name__)
_UNLABELLED = "no label (it is empty, or a word such as NA; --no-label says which words)"
_SOURCES = "source_info"  # RAGTruth keeps its prompts in a file of this name
_FEWEST_ROWS_OF_A_SUM = 10  # of fewer, one may be the sum of the others by chance


class Span(NamedTuple):
    """Characters of a text, from `start` up to but not including `stop`, and their label."""

    start: int
    stop: int
    label: int  # one of `Concept.labels`, or `LEFT_OUT`


class Answer(NamedTuple):
    """A labelled text. It may be a model's answer to a prompt."""

    before: Messages  # the prompt, if there is one
    text: str
    spans: list[Span]
    group: str  # a group is never divided between training and test
    origin: str  # file name and line


class Labelled(NamedTuple):
    """All that some files of labels hold."""

    concept: Concept
    field: str  # the name of the labels' field
    has_spans: bool  # labels mark spans inside texts, and not only whole texts
    answers: list[Answer]


class _Row(NamedTuple):
    """An answer whose labels are still as they are written."""

    answer: Answer  # with no spans
    marks: list[Mark] | None
    is_whole: bool  # its one label is for the whole text
    field: str  # of the labels
    where: str  # the path and the line


def read_labels(
    patterns: Sequence[PathLike],
    group_by: str | None = None,
    text_field: str | None = None,
    label_field: str | None = None,
    prompt_field: Sequence[str] | None = None,
    **meaning: Any,
) -> Labelled:
    """Reads files of labels, says which fields it takes, and counts what it leaves out.

    Args:
        patterns: Files, globs or folders.
        group_by: The field whose values are the groups. By default it is `topic` or `source_id`, or else each
            prompt or text is a group.
        text_field: The field with the text, if its name is not a usual one.
        label_field: The field with the label or the spans, if its name is not a usual one.
        prompt_field: The fields with the prompt that the text answers. [""] means that there is none.
        **meaning: The attributes of `Meaning`, such as `positive` and `label_type`.
    """
    stated = Meaning(**meaning)
    named = Fields(text_field or "", label_field or "", prompt_field, group_by or "")
    paths = find_files(patterns, lambda path: suffix_of(path) in records.SUFFIXES, "labels")
    files_named = collections.Counter(path.name for path in paths)
    rows: list[_Row] = []
    for path in paths:
        if not _holds_sources(path):
            rows += _read_file(path, path.name if files_named[path.name] == 1 else str(path), named)

    usages = _usages(rows)
    missing = label_words.missing_words(usages, stated)
    usages = {word: usage for word, usage in usages.items() if word not in missing}
    if not usages:
        raise BsfError(f"There is no labelled text in {listed([str(pattern) for pattern in patterns])}.")
    has_spans = not all(row.is_whole for row in rows)
    concept = label_words.choose_concept(usages, stated, has_spans)
    return Labelled(concept, "label" if has_spans else rows[0].field, has_spans, _answers(rows, concept, missing))


def as_prompt(prompt: str | None) -> Messages:
    """Returns a user's question as the messages before an answer."""
    return [{"role": "user", "content": prompt}] if prompt else []


def _read_file(path: Path, short_name: str, named: Fields) -> list[_Row]:
    """Returns a row for each record. All the records of a file have the same form."""
    headings = [*filter(None, [named.text, named.label]), *TEXT_FIELDS, *LABEL_FIELDS]
    try:
        by_line = list(records.read_records(path, headings, fewest_columns=2))
    except records.NoHeader as error:
        advice = "Name its columns with --text-field and --label-field. If it has no header, add one."
        raise BsfError(f"{error} {advice}") from None
    if not by_line:
        left_out.report(1, "file", "empty", str(path))
        return []
    fields, read = _form_of([values for _, values in by_line], named, path)
    _log.info(f"{short_name}: {fields}")
    needs_sources = read is label_records.read_ragtruth and not fields.prompt
    sources = dict(_read_sources(path.parent)) if needs_sources else {}

    rows = []
    ungrouped = []
    for line, values in by_line:
        record = Record(values, f"{path}, line {line}")
        text, marks, before = read(record, fields)
        prompt = "\n\n".join(filter(None, map(record.text, fields.prompt or ())))
        if needs_sources and (source := as_word(record.get("source_id"))):
            prompt = sources.get(source, "")
            if not prompt:
                raise BsfError(
                    f"{record.where}: its labels are judged against source {source}, whose prompt is missing. "
                    f"Put RAGTruth's {_SOURCES}.jsonl in {path.parent}, or give the record a `prompt`."
                )
        before = before or as_prompt(prompt)
        group = before[-1]["content"].strip() if before else text
        if fields.group and values.get(fields.group) not in (None, ""):
            group = str(values[fields.group]).strip().lower()
        elif fields.group and text.strip():
            ungrouped.append(line)
        answer = Answer(before, text, [], group, f"{short_name}:{line}")
        rows.append(_Row(answer, marks, read is label_records.read_whole_text, fields.label, record.where))
    if ungrouped:
        _log.warning(
            f"{short_name}: {fields.group!r} is empty in {len(ungrouped):,} of {len(rows):,} rows, first on line "
            f"{ungrouped[0]}. Those rows are grouped by their prompt, or else by their text."
        )
    if suffix_of(path) in (*records.DELIMITED, *records.COLUMNAR):
        _refuse_summaries([row for row in rows if row.is_whole and row.answer.text])
    return rows


def _form_of(all_values: Sequence[dict[str, Any]], named: Fields, path: Path) -> tuple[Fields, Reader]:
    """Returns a file's fields, and the reader for its records. It names the other fields of text, which go unread."""
    names = list(dict.fromkeys(name for values in all_values for name in values))

    def nested_under(name: str) -> list[Any]:
        key = records.key_in(names, name)
        cells = [decoded(values[key]) for values in all_values if key in values]
        return [cell for cell in cells if isinstance(cell, list | dict)]

    data_set = None
    if not (named.text or named.label or usual(names, LABEL_FIELDS)):
        for (text, label), read in label_records.DATA_SETS.items():
            if records.key_in(names, text) and nested_under(label):
                named = named._replace(text=text, label=label)
                data_set = read
    fields = find_fields(named, names, path)

    with_text = {name for values in all_values for name, value in values.items() if _is_text(value)}
    with_text -= {fields.text, fields.label, fields.group, *(fields.prompt or ())}
    unread = [name for name in names if name in with_text]
    cause = f"the model does not read {listed(unread)} of {path.name}. If one is a prompt, add --prompt-field"
    left_out.report(len(unread), "field", cause)

    if data_set:
        return fields, data_set
    if not any(_is_list_of_spans(cell) for cell in nested_under(fields.label)):
        return fields, label_records.read_whole_text
    is_ragtruth = (fields.text.lower(), fields.label.lower()) == ("response", "labels")
    return fields, label_records.read_ragtruth if is_ragtruth else label_records.read_spans


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def _is_list_of_spans(value: Any) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], dict | list))


def _holds_sources(path: Path) -> bool:
    return path.name.lower().startswith(_SOURCES) and suffix_of(path) in records.SUFFIXES


def _read_sources(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the id and the prompt of each of RAGTruth's sources."""
    for path in filter(_holds_sources, (folder / name for name in names_in(folder))):
        for line, values in records.read_records(path, ["source_id"]):
            record = Record(values, f"{path}, line {line}")
            yield as_word(record.get("source_id", is_required=True)), record.text("prompt")


def _refuse_summaries(rows: Sequence[_Row]) -> None:
    """Refuses a row that a spreadsheet adds: its label is a number, and it is called "Total" or is the others' sum."""
    labels = [mark.written for row in rows for mark in row.marks or ()]
    if len(set(labels)) <= 2:  # two classes, in which "mean" or "count" is a word like any other
        return
    for decimal_mark in ".,":
        values = [as_number(label, decimal_mark) for label in labels]
        amounts = [value for value in values if value]
        half = sum(amounts) / 2 if len(amounts) > _FEWEST_ROWS_OF_A_SUM and min(amounts) > 0 else math.nan
        for row, value in zip(rows, values, strict=True):
            if value is not None and (SUMMARY.fullmatch(row.answer.text) or math.isclose(value, half)):
                raise BsfError(
                    f"{row.where}: the row {row.answer.text!r:.60} seems to sum up the others. "
                    "Delete it. If it is an example, save the file as JSON Lines."
                )


def _usages(rows: Sequence[_Row]) -> dict[str, Usage]:
    """Returns where and how each label is used."""
    usages: dict[str, Usage] = {}
    for row in rows:
        for mark in row.marks if row.marks and row.answer.text.strip() else ():
            usage = usages.setdefault(as_word(mark.written), Usage(row.where, row.field))
            is_number = isinstance(mark.written, numbers.Number)
            usage.spellings[mark.written if is_number else str(mark.written).strip()] += 1
            usage.groups.add(row.answer.group)
    return usages


def _answers(rows: Sequence[_Row], concept: Concept, missing: set[str]) -> list[Answer]:
    """Gives each span its label, and counts what is left out."""
    answers = []
    moved = []
    with left_out.Counts() as omitted:
        for answer, marks, is_whole, *_ in rows:
            if marks is None or not answer.text.strip():
                omitted.add("row", _UNLABELLED if marks is None else "no text", answer.origin)
                continue
            unit = "row" if is_whole else "span"
            for mark in marks:
                word = as_word(mark.written)
                label = concept.labels.get(word, LEFT_OUT)
                if mark.place:
                    answer.spans.append(Span(*mark.place, label))
                if word in missing:
                    omitted.add(unit, _UNLABELLED, answer.origin)
                elif label == LEFT_OUT:
                    omitted.add(unit, RARE_CLASS, f"{answer.origin} ({mark.written!r:.40})")
                elif not mark.place:
                    omitted.add("span", "not in the answer, or there twice with no offset", answer.origin)
                elif mark.is_moved:
                    moved.append(answer.origin)
            if not is_whole or answer.spans[0].label != LEFT_OUT:
                answers.append(answer)
    if moved:
        _log.warning(
            f"Spans whose offsets point at other text than they quote: {len(moved):,}, the first in {moved[0]}. "
            "Each is placed at the nearest copy of its quote."
        )
    return answers
