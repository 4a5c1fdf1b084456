"""Reads files of labels into texts with labelled spans. A label for a whole text is a span that covers it."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats import label_fields, records
from bsf_jax.formats.conversations import Messages
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.label_records import Record, Row, Sources, holds_sources, holds_spans, read_annotated, read_fields
from bsf_jax.formats.label_words import (
    FEWEST_GROUPS_OF_A_CLASS,
    LEFT_OUT,
    NO_LABEL,
    Concept,
    Usage,
    as_word,
    choose_concept,
)
from bsf_jax.formats.paths import PathLike

_log = logging.getLogger(__name__)
_GROUP_FIELDS = ("topic", "source_id")
_UNLABELLED = "no label (it is empty, null, NA or unknown)"
_RARE = f"its class is in fewer than {FEWEST_GROUPS_OF_A_CLASS} documents or groups"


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
    field: str  # the name of the labels' field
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
    label_type: str | None = None,
) -> Labelled:
    """Reads files of labels, and counts what it leaves out.

    Args:
        patterns: Files, globs or folders.
        group_by: The field whose values are the groups. By default it is `topic` or `source_id`, or else each
            prompt or text is a group.
        positive: One label to tell from all others.
        text_field: The field with the text, if that is not clear.
        label_field: The field with the label or the spans, if that is not clear.
        label_type: "classes" or "number", for labels such as 1 to 5.
    """
    found = find_files(patterns, lambda path: records.suffix_of(path) in records.SUFFIXES, "labels")
    source_files = [path for path in found if holds_sources(path)]
    entries: list[_Entry] = []
    for path in found:
        if path not in source_files:
            file = _LabelFile(path, text_field, label_field, group_by, positive)
            entries += file.entries(Sources(path, source_files))

    has_spans = not all(entry.row.is_whole for entry in entries)
    concept = choose_concept(_usages(entries), positive, label_type, has_spans)
    labelled = Labelled(concept, entries[0].field if entries else "", has_spans)
    _add_answers(entries, labelled)
    if not labelled.answers or not concept.labels:
        raise BsfError(f"{', '.join(map(str, patterns))} holds no labelled text.")
    return labelled


class _LabelFile:
    """One file, with what the user has said about its fields."""

    def __init__(
        self, path: Path, text_field: str | None, label_field: str | None, group_by: str | None, positive: str | None
    ):
        self._path = path
        self._positive = positive
        header_names = [text_field] if text_field else label_fields.TEXT_FIELDS
        self._records = list(records.read_records(path, header_names, guess_header=True))
        self._columns = label_fields.columns_of([fields for _, fields in self._records])
        self._text_field = self._named(text_field, "--text-field")
        self._label_field = self._named(label_field, "--label-field")
        self._group_by = self._named(group_by, "--group-by")

    def entries(self, sources: Sources) -> Iterator[_Entry]:
        """Yields what each record says."""
        if not self._records:
            left_out.report(1, "file", "empty", str(self._path))
        for line, fields in self._records:
            record = Record(fields, f"{self._path}, line {line}")
            row = None if self._text_field or self._label_field else read_annotated(record, sources)
            label_field = "label"
            if row is None and self._is_blank(record):
                row = Row([], "", [], is_whole=True)
            if row is None:
                text_field, label_field, has_spans = self._fields
                row = read_fields(record, text_field, label_field, has_spans)
                label_field = "label" if has_spans else label_field
            yield _Entry(row, label_field, self._group_of(record, row, label_field), self._path, line)

    @functools.cached_property
    def _fields(self) -> tuple[str, str, bool]:
        """The text's field, the labels' field, and whether that holds spans."""
        if records.suffix_of(self._path) in records.DELIMITED and not self._label_field:
            label_fields.check_has_header(self._columns, self._path)
        text_field = self._text_field or label_fields.find_text_field(self._columns, self._label_field, self._path)
        label_field = self._label_field or label_fields.find_label_field(
            self._columns, text_field, self._group_by, self._positive, self._path
        )
        if text_field == label_field:
            raise BsfError(f"--text-field and --label-field both name {text_field!r}.")
        _log.info(f"{self._path.name}: the text is in {text_field!r}, and the labels are in {label_field!r}.")
        return text_field, label_field, holds_spans(self._columns[label_field])

    def _named(self, name: str | None, flag: str) -> str | None:
        """Returns the field that a flag names, in the file's own letter case."""
        if name is None or not self._records:
            return None
        if key := records.key_in(self._columns, name):
            return key
        raise BsfError(f"{self._path} has no field {name!r}, which {flag} names. Its fields are {list(self._columns)}.")

    def _is_blank(self, record: Record) -> bool:
        """Says whether a record of an annotated format has null for its text."""
        names = ("conversation", "output", "response")
        is_annotated = record.has("annotations", "sentences") and record.has(*names)
        return is_annotated and not record.get(*names) and not self._text_field

    def _group_of(self, record: Record, row: Row, label_field: str) -> str:
        names = [name for name in _GROUP_FIELDS if name != label_field.strip().lower()]
        given = record.get(self._group_by) if self._group_by else record.get(*names)
        if given not in (None, ""):
            return str(given).strip().lower()
        return row.before[-1]["content"] if row.before else row.text


def _usages(entries: Iterable[_Entry]) -> dict[str, Usage]:
    """Returns where and how each label is used."""
    usages: dict[str, Usage] = {}
    for entry in entries:
        if not entry.row.text.strip():
            continue
        for mark in entry.row.marks or ():
            word = as_word(mark.written)
            if word not in usages:
                usages[word] = Usage(f"{entry.path}, line {entry.line}")
            usages[word].spellings[str(mark.written).strip()] += 1
            usages[word].groups.add(entry.group)
    return usages


def _add_answers(entries: Sequence[_Entry], labelled: Labelled) -> None:
    """Gives each span its label, and counts what is left out."""
    files_named = collections.Counter(path.name for path in {entry.path for entry in entries})
    moved = []
    with left_out.Counts() as omitted:
        for row, _, group, path, line in entries:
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
                if label == LEFT_OUT and word in NO_LABEL:
                    labelled.unannotated += row.is_whole
                    omitted.add("row" if row.is_whole else "span", _UNLABELLED, origin)
                elif label == LEFT_OUT:
                    omitted.add("row" if row.is_whole else "span", _RARE, f"{origin} ({mark.written!r:.40})")
                elif not mark.place:
                    labelled.unplaced.append(origin)
                    omitted.add("span", "not in the answer, or there twice with no offset", origin)
                elif mark.is_moved:
                    moved.append(origin)
            if not row.is_whole or spans[0].label != LEFT_OUT:
                labelled.answers.append(Answer(row.before, row.text, spans, group, origin))
    if moved:
        _log.warning(
            f"Spans whose offsets point at other text than they quote: {len(moved):,}, the first in {moved[0]}. "
            "Each is placed at the nearest copy of its quote."
        )
