"""Reads one record of a label file: a text with its label or its spans, or a record of a hallucination data set."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.formats.paths import names_in
from bsf_jax.readers import records
from bsf_jax.readers.conversations import Messages, as_messages, decoded
from bsf_jax.readers.label_fields import PROMPT_FIELDS
from bsf_jax.readers.label_words import NO_LABEL, as_word, unabbreviated
from bsf_jax.readers.quotes import Place, find_quote, find_sentence

_SOURCES = "source_info"  # RAGTruth keeps its prompts in a file of this name
_ANSWERS = ("conversation", "output", "response")  # where the annotated formats keep their text


class Mark(NamedTuple):
    """A span with its label as it is written. Its class is not yet known, since that depends on all the labels."""

    place: Place | None  # None if it cannot be placed
    written: Any
    is_moved: bool = False  # its offsets point at other text than it quotes


class Row(NamedTuple):
    """What one record says."""

    text: str
    marks: list[Mark] | None  # None if it was never annotated
    fields: tuple[str, str]  # the names of the text's field and the labels'
    is_whole: bool = False  # its one label is for the whole text
    before: Messages | None = None  # the prompt, in a format that does not keep it in a field of its own


@dataclasses.dataclass(frozen=True)
class Record:
    """A record or a part of one. It finds fields in any letter case, and its errors name the file and the line."""

    fields: Any
    where: str

    def has(self, *names: str) -> bool:
        """Says whether it has any of these fields, even a null one."""
        if not isinstance(self.fields, dict):
            raise BsfError(f"{self.where}: {self.fields!r:.60} should be an object with a field {names[0]!r}.")
        return records.key_in(self.fields, *names) is not None

    def get(self, *names: str) -> Any:
        """Returns the first of these fields that is not null. A table's rows have nulls for fields that they lack."""
        values = (self.fields[records.key_in(self.fields, name)] for name in names if self.has(name))
        return next((value for value in values if value is not None), None)

    def text(self, *names: str) -> str:
        """Returns a field that holds text, or "" if it is missing."""
        value = self.get(*names)
        if type(value) is int:  # a quoted year, which a table has made a number
            return str(value)
        if not isinstance(value, str | None):
            raise BsfError(f"{self.where}: {names[0]!r} must be a string, not {value!r:.60}.")
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        return (value or "").encode(errors="replace").decode()

    def offset(self, name: str) -> int | None:
        """Returns a whole number, or None. Spreadsheets and pandas write 4 as 4.0 or "4", and None as NaN."""
        value = self.get(name)
        if as_word(value) in {"none", *NO_LABEL}:
            return None
        if not re.fullmatch(r"-?\d+", as_word(value)):
            raise BsfError(f"{self.where}: a span's {name!r} must be a whole number, not {value!r:.60}.")
        return int(as_word(value))

    def each(self, name: str) -> list["Record"]:
        """Returns the items of a list. A table's cell may hold the list as JSON."""
        items = decoded(self.get(name)) or []
        if not isinstance(items, list):
            raise BsfError(f"{self.where}: {name!r} must be a list.")
        return [Record(item, self.where) for item in items]

    def label(self, name: str = "label") -> Any:
        """Returns a label as it is written. Its field must exist, and may be null."""
        return self.require(name).get(name)

    def require(self, *names: str) -> "Record":
        """Returns the record, after it has checked that one of these fields exists."""
        if not self.has(*names):
            raise BsfError(f"{self.where} has no field {names[0]!r} among {listed(self.fields)}.")
        return self

    @property
    def source(self) -> str:
        """The id of a RAGTruth record's source."""
        return str(self.require("source_id").get("source_id")).strip().removesuffix(".0")


class Sources:
    """The prompts of a RAGTruth file's responses. They lie beside it, or else in a file that the user named."""

    def __init__(self, responses: Path, named: Sequence[Path]):
        self._folder = responses.parent
        self._named = named
        self._prompts: dict[str, str] | None = None

    def prompt_of(self, response: Record) -> str:
        """Returns the prompt that a response answers."""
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
        beside = [self._folder / name for name in names_in(self._folder) if holds_sources(Path(name))]
        for path in beside or self._named:
            for number, fields in records.read_records(path, ["source_id"]):
                record = Record(fields, f"{path}, line {number}")
                yield record.source, record.text("prompt")


def holds_sources(path: Path) -> bool:
    """Says whether a file has RAGTruth's prompts, and so no labels."""
    return path.name.lower().startswith(_SOURCES) and records.suffix_of(path) in records.SUFFIXES


def read_annotated(record: Record, sources: Sources) -> Row | None:
    """Reads a record in one of the formats of annotated answers. Returns None if it is in none of them."""
    if record.get("statement") is not None:
        return None
    if record.get("answer") is not None and record.has("spans"):
        return read_fields(record, "answer", "spans", has_spans=True)
    if record.get("conversation") and not record.has("label"):
        turns = [turn.require("role", "from").fields for turn in record.each("conversation")]
        *before, last = as_messages(turns, record.where)
        text = Record(last, record.where).text("content")
        return Row(text, _marks(record, "annotations", text), ("conversation", "annotations"), before=before)
    if record.get("response") is not None and isinstance(record.get("labels"), list):  # RAGTruth
        text = record.text("response")
        is_in_sources = not record.get(*PROMPT_FIELDS) and record.get("source_id") is not None
        prompt = as_prompt(sources.prompt_of(record)) if is_in_sources else None
        return Row(text, _marks(record, "labels", text, "not supported"), ("response", "labels"), before=prompt)
    if record.get("response") is not None and isinstance(record.get("sentences"), dict):  # Factcheck-Bench
        text = record.text("response")
        return Row(text, list(_sentence_marks(text, _factcheck_sentences(record))), ("response", "sentences"))
    if record.get("output") is not None and record.has("annotations"):  # FActScore
        text = record.text("output")
        marks = list(_sentence_marks(text, _factscore_sentences(record)))
        return Row(text, marks if record.get("annotations") else None, ("output", "annotations"))
    if record.has("annotations", "sentences") and record.has(*_ANSWERS) and not record.get(*_ANSWERS):
        return Row("", [], ("", ""), is_whole=True)  # one of those, with null for its text
    return None


def read_fields(record: Record, text_field: str, label_field: str, has_spans: bool) -> Row:
    """Reads a text, and a field that has either its spans or one label for all of it."""
    text = record.text(text_field)
    if has_spans:
        return Row(text, _marks(record, label_field, text) if text else [], (text_field, label_field))
    label = decoded(record.get(label_field))
    if isinstance(label, list | dict):
        raise BsfError(
            f"{record.where}: {label_field!r} must be one label, or a list of spans that each have a `start`, an "
            f"`end` and a `label`. It is {label!r:.60}."
        )
    text = text.strip()
    return Row(text, [Mark((0, len(text)), label)], (text_field, label_field), is_whole=True)


def holds_spans(values: Iterable[Any]) -> bool:
    """Says whether a field's values are lists of spans."""
    lists = (value for value in map(decoded, values) if isinstance(value, list))
    return any(isinstance(item, dict | list) for each in lists for item in each[:1])


def as_prompt(prompt: str | None) -> Messages:
    """Returns a user's question as the messages before an answer."""
    return [{"role": "user", "content": prompt}] if prompt else []


def _marks(record: Record, field: str, text: str, word: str | None = None) -> list[Mark] | None:
    """Reads the spans under `field`. `word` is the label of those with none, in a format that marks one class only."""
    if record.get(field) in (None, ""):
        return None
    marks = []
    for span in record.each(field):
        if isinstance(span.fields, list) and len(span.fields) == 3:  # as doccano and spaCy write it
            span = Record(dict(zip(("start", "end", "label"), span.fields, strict=True)), span.where)
        if span.fields is None:
            marks.append(Mark(None, ""))
        else:
            marks.append(_mark(span, text, word if word and span.get("label") is None else span.label()))
    return marks


def _mark(span: Record, text: str, word: Any) -> Mark:
    """Places one span. Its quote is trusted above its offsets, which often count bytes, or another version's text."""
    start = span.offset("start")
    stop = span.offset("end")
    quote = span.text("text", "span")
    if not quote.strip():
        if start == stop:
            return Mark(None, word)
        if start is None or stop is None or not 0 <= start < stop <= len(text):
            raise BsfError(f"{span.where}: a span runs from {start} to {stop}, in a text of {len(text)} characters.")
        return Mark((start, stop), word)
    if start is None or start < 0:
        index = span.offset("index")
        return Mark(find_quote(text, quote, None if index is None or index < 0 else index), word)
    if stop is not None and stop <= len(text) and text[start:stop].lower().split() == quote.lower().split():
        return Mark((start, stop), word)
    return Mark(find_quote(text, quote, start), word, is_moved=stop is not None)


def _sentence_marks(text: str, sentences: Iterable[tuple[str, str | None]]) -> Iterator[Mark]:
    """Places sentences that come in the text's order. One whose word is None makes no claim, and stays filler."""
    reached = 0
    for sentence, word in sentences:
        if place := find_sentence(text, sentence, reached):
            reached = place[1]
        if word is not None:
            yield Mark(place, word)


def _factscore_sentences(record: Record) -> Iterator[tuple[str, str | None]]:
    """Yields each sentence and its label. A sentence is not supported if any of its facts is not."""
    for sentence in record.each("annotations"):
        words = {unabbreviated(as_word(fact.label())) for fact in sentence.each("human-atomic-facts")} - {"irrelevant"}
        if others := words - {"supported", "not supported"} - NO_LABEL:
            raise BsfError(f"{record.where}: a fact's label must be S, NS or IR, not {min(others)!r:.60}.")
        label: str | None
        if "not supported" in words:
            label = "not supported"
        elif words & NO_LABEL:
            label = ""
        else:
            label = "supported" if words else None
        yield sentence.text("text"), label


def _factcheck_sentences(record: Record) -> Iterator[tuple[str, str | None]]:
    for fields in filter(None, record.get("sentences").values()):
        sentence = Record(fields, record.where)
        word = as_word(sentence.label("sentence_factuality_label"))
        yield sentence.text("text"), None if word == "na" else word  # "NA" is for a sentence with no claim
