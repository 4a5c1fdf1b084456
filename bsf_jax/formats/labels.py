"""Answers with labelled spans, from six formats. A record's fields tell which it is."""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats import records
from bsf_jax.formats.conversations import Messages, as_messages
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.label_words import LEFT_OUT, NO_LABEL, Classes, as_word, choose_classes
from bsf_jax.formats.paths import PathLike, names_in
from bsf_jax.formats.quotes import Place, find_quote, find_sentence

_log = logging.getLogger(__name__)
_SOURCES = "source_info"  # RAGTruth keeps its prompts in a file of this name


class Span(NamedTuple):
    start: int
    stop: int
    label: int  # a class from `label_words`


@dataclasses.dataclass(frozen=True)
class Answer:
    before: Messages  # empty for a bare statement
    text: str
    spans: list[Span]
    group: str  # a split keeps those of one group together
    origin: str  # file name and line


@dataclasses.dataclass
class Labelled:
    classes: Classes
    answers: list[Answer] = dataclasses.field(default_factory=list)
    unplaced: list[str] = dataclasses.field(default_factory=list)  # the origin of each span that is not in its answer
    unannotated: int = 0


class _Mark(NamedTuple):
    """A span whose class is not yet known, since that depends on the words in all the files."""

    place: Place | None  # None if it cannot be placed
    word: str
    is_moved: bool = False  # its offsets point at other text than it quotes


class _Row(NamedTuple):
    before: Messages
    text: str
    marks: list[_Mark] | None  # None if it was never annotated
    is_statement: bool = False


def read_labels(patterns: Sequence[PathLike], group_by: str | None = None, positive: str | None = None) -> Labelled:
    """Reads files of labels. `positive` names the label to detect, if it is not the usual one.

    Without `group_by`, a group is a topic, or a source, or else a prompt or a statement.
    """
    found = find_files(patterns, lambda path: records.suffix_of(path) in records.SUFFIXES, "labels")
    paths = [path for path in found if not _holds_sources(path)]
    named_sources = [path for path in found if _holds_sources(path)]
    repeated = collections.Counter(path.name for path in paths)
    rows: list[tuple[_Row, str, str]] = []
    words: dict[str, str] = {}
    for path in paths:
        name = path.name if repeated[path.name] == 1 else str(path)
        sources = _Sources(path, named_sources)
        has_groups = False
        for number, fields in records.read_records(path, ["statement"]):
            record = _Record(fields, f"{path}, line {number}")
            row = _parse(record, sources)
            for mark in row.marks or ():
                words.setdefault(mark.word, record.where)
            group = record.get(group_by) if group_by else record.get("topic", "source_id")
            has_groups |= group is not None
            rows.append((row, _group_of(row, group), f"{name}:{number}"))
        if group_by and not has_groups:
            raise BsfError(f"{path} has no field {group_by!r} to group by.")
    has_spans = any(not row.is_statement for row, _, _ in rows)
    labelled = _classified(rows, choose_classes(words, positive, has_spans))
    if not labelled.answers:
        raise BsfError(f"{', '.join(map(str, patterns))} holds no labelled answer.")
    return labelled


def _group_of(row: _Row, given: Any) -> str:
    if given not in (None, ""):
        return str(given).strip().lower()
    return row.before[-1]["content"] if row.before else row.text


def _classified(rows: Iterable[tuple[_Row, str, str]], classes: Classes) -> Labelled:
    """Turns rows, with their groups and origins, into answers, and counts what is left out."""
    labelled = Labelled(classes)
    moved = []
    with left_out.Counts() as omitted:
        for row, group, origin in rows:
            if row.marks is None or (row.is_statement and classes.of(row.marks[0].word) == LEFT_OUT):
                labelled.unannotated += 1
                omitted.add("row", "no label", origin)
                continue
            if not row.text.strip():
                omitted.add("row", "no text", origin)
                continue
            spans = []
            for mark in row.marks:
                label = classes.of(mark.word)
                if mark.place:
                    spans.append(Span(*mark.place, label))
                if label == LEFT_OUT:
                    omitted.add("span", "no label", origin)
                elif not mark.place:
                    labelled.unplaced.append(origin)
                    omitted.add("span", "not in the answer, or there twice with no offset", origin)
                elif mark.is_moved:
                    moved.append(origin)
            labelled.answers.append(Answer(row.before, row.text, spans, group, origin))
    if moved:
        _log.warning(
            f"Spans whose offsets point at other text than they quote: {len(moved):,}, the first in {moved[0]}. "
            "Each is placed at the nearest copy of its quote."
        )
    return labelled


@dataclasses.dataclass(frozen=True)
class _Record:
    fields: Any
    where: str

    def has(self, *names: str) -> bool:
        if not isinstance(self.fields, dict):
            raise BsfError(f"{self.where}: {self.fields!r} should be an object with a field {names[0]!r}.")
        return records.key_in(self.fields, *names) is not None

    def get(self, *names: str) -> Any:
        """Returns the first of these fields that is not null. A table's rows have nulls for fields that they lack."""
        values = (self.fields[records.key_in(self.fields, name)] for name in names if self.has(name))
        return next((value for value in values if value is not None), None)

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if type(value) is int:  # a quoted year, which a table has made a number
            return str(value)
        if not isinstance(value, str | None):
            raise BsfError(f"{self.where}: {names[0]!r} must be a string, not {value!r}.")
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        return (value or "").encode(errors="replace").decode()

    def offset(self, name: str) -> int | None:
        """Spreadsheets and pandas write 4 as 4.0 or "4", and a missing number as NaN."""
        value = self.get(name)
        if as_word(value) in NO_LABEL:
            return None
        if not re.fullmatch(r"-?\d+", as_word(value)):
            raise BsfError(f"{self.where}: a span's {name!r} must be a whole number, not {value!r}.")
        return int(as_word(value))

    def each(self, name: str) -> list["_Record"]:
        if not isinstance(items := self.get(name) or [], list):
            raise BsfError(f"{self.where}: {name!r} must be a list.")
        return [_Record(item, self.where) for item in items]

    def word(self, name: str = "label") -> str:
        return as_word(self.require(name).get(name))

    def require(self, *names: str) -> "_Record":
        if not self.has(*names):
            raise BsfError(f"{self.where} has no field {names[0]!r} among {list(self.fields)}.")
        return self

    @property
    def source(self) -> str:
        return str(self.require("source_id").get("source_id")).strip().removesuffix(".0")


class _Sources:
    """The prompts of a RAGTruth file's responses. They lie beside it, or else in a file that the user named."""

    def __init__(self, responses: Path, named: Sequence[Path]):
        self._folder = responses.parent
        self._named = named
        self._prompts: dict[str, str] | None = None

    def prompt_of(self, response: _Record) -> str:
        if self._prompts is None:
            self._prompts = dict(self._read())
        source = response.source
        if not self._prompts.get(source):
            raise BsfError(
                f"{response.where}: its labels are judged against source {source}, whose prompt is missing. "
                f"Put RAGTruth's {_SOURCES}.jsonl in {self._folder}, or give the record a `prompt`."
            )
        return self._prompts[source]

    def _read(self) -> Iterator[tuple[str, str]]:
        beside = [self._folder / name for name in names_in(self._folder) if _holds_sources(Path(name))]
        for path in beside or self._named:
            for number, fields in records.read_records(path, ["source_id"]):
                record = _Record(fields, f"{path}, line {number}")
                yield record.source, record.text("prompt")


def _holds_sources(path: Path) -> bool:
    return path.name.lower().startswith(_SOURCES) and records.suffix_of(path) in records.SUFFIXES


def _parse(record: _Record, sources: _Sources) -> _Row:
    asked = as_prompt(record.text("prompt", "input"))
    if record.get("statement") is not None:
        text = record.text("statement").strip()
        return _Row([], text, [_Mark((0, len(text)), record.word())], is_statement=True)
    if record.get("answer") is not None:
        text = record.text("answer")
        return _Row(asked, text, _marks(record, "spans", text))
    if record.get("conversation"):
        turns = [turn.require("role", "from").fields for turn in record.each("conversation")]
        *before, last = as_messages(turns, record.where)
        text = _Record(last, record.where).text("content")
        return _Row(before, text, _marks(record, "annotations", text))
    if record.get("response") is not None and record.has("labels"):
        text = record.text("response")
        if not asked and record.get("source_id") is not None:
            asked = as_prompt(sources.prompt_of(record))
        return _Row(asked, text, _marks(record, "labels", text, "not supported"))
    if record.get("response") is not None and isinstance(record.get("sentences"), dict):
        text = record.text("response")
        return _Row(asked, text, list(_sentence_marks(text, _factcheck_sentences(record))))
    if record.get("output") is not None:
        text = record.text("output")
        marks = list(_sentence_marks(text, _factscore_sentences(record)))
        return _Row(asked, text, marks if record.get("annotations") else None)
    if record.has("statement", "answer", "conversation", "output"):
        return _Row([], "", [])  # its text is null
    raise BsfError(
        f"{record.where} is in no format that is known. It needs `statement`, `answer`, `conversation`, `output`, "
        f"or `response` with `labels` or `sentences`, and it has {list(record.fields)}."
    )


def as_prompt(prompt: str | None) -> Messages:
    """Returns a user's question as the messages before an answer."""
    return [{"role": "user", "content": prompt}] if prompt else []


def _marks(record: _Record, field: str, text: str, word: str | None = None) -> list[_Mark] | None:
    """Reads the spans under `field`. `word` is their label, in a format that marks one class only."""
    if record.get(field) is None:
        return None
    return [
        _Mark(None, "") if span.fields is None else _mark(span, text, word or span.word())
        for span in record.each(field)
    ]


def _mark(span: _Record, text: str, word: str) -> _Mark:
    """Places one span. Its quote is trusted above its offsets, which often count bytes, or another version's text."""
    start = span.offset("start")
    stop = span.offset("end")
    quote = span.text("text", "span")
    if not quote.strip():
        if start == stop:
            return _Mark(None, word)
        if start is None or stop is None or not 0 <= start < stop <= len(text):
            raise BsfError(f"{span.where}: a span runs from {start} to {stop}, in a text of {len(text)} characters.")
        return _Mark((start, stop), word)
    if start is None or start < 0:
        index = span.offset("index")
        return _Mark(find_quote(text, quote, None if index is None or index < 0 else index), word)
    if stop is not None and stop <= len(text) and text[start:stop].lower().split() == quote.lower().split():
        return _Mark((start, stop), word)
    return _Mark(find_quote(text, quote, start), word, is_moved=stop is not None)


def _sentence_marks(text: str, sentences: Iterable[tuple[str, str | None]]) -> Iterator[_Mark]:
    """Places sentences that come in the text's order. One whose word is None makes no claim, and stays filler."""
    reached = 0
    for sentence, word in sentences:
        if place := find_sentence(text, sentence, reached):
            reached = place[1]
        if word is not None:
            yield _Mark(place, word)


def _factscore_sentences(record: _Record) -> Iterator[tuple[str, str | None]]:
    """A sentence is not supported if any of its facts is not."""
    for sentence in record.each("annotations"):
        words = {fact.word() for fact in sentence.each("human-atomic-facts")} - {"irrelevant"}
        if others := words - {"supported", "not supported"} - NO_LABEL:
            raise BsfError(f"{record.where}: a fact's label must be S, NS or IR, not {min(others)!r}.")
        worst = "not supported" if "not supported" in words else min(words & NO_LABEL or words, default=None)
        yield sentence.text("text"), worst


def _factcheck_sentences(record: _Record) -> Iterator[tuple[str, str | None]]:
    for fields in filter(None, record.get("sentences").values()):
        sentence = _Record(fields, record.where)
        word = sentence.word("sentence_factuality_label")
        yield sentence.text("text"), None if word == "na" else word  # "NA" is for a sentence with no claim
