"""Reads one record of a label file: a text with its label or its spans, or a record of a hallucination data set."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers.conversations import Messages, as_messages, decoded
from bsf_jax.readers.label_fields import Fields
from bsf_jax.readers.label_words import NO_LABEL, as_word, unabbreviated
from bsf_jax.readers.quotes import Place, find_quote, find_sentence
from bsf_jax.readers.records import key_in


class Mark(NamedTuple):
    """A span with its label as it is written. Its class is not yet known, since that depends on all the labels."""

    place: Place | None  # None if it cannot be placed
    written: Any
    is_moved: bool = False  # its offsets point at other text than it quotes


class MarkedText(NamedTuple):
    """What one record says."""

    text: str
    marks: list[Mark] | None  # None if it was never annotated
    before: Messages | None = None  # the prompt, in a format that does not keep it in a field of its own


@dataclasses.dataclass(frozen=True)
class Record:
    """A record or a part of one. It finds fields in any letter case, and its errors name the file and the line."""

    fields: Any
    where: str

    def get(self, name: str, is_required: bool = False) -> Any:
        """Returns a field's value, or None if it is missing. A required field must exist, but may be null."""
        if not isinstance(self.fields, dict):
            raise BsfError(f"{self.where}: {self.fields!r:.60} should be an object with a field {name!r}.")
        key = key_in(self.fields, name)
        if key is None and is_required:
            raise BsfError(f"{self.where} has no field {name!r} among {listed(self.fields)}.")
        return self.fields.get(key)

    def text(self, name: str) -> str:
        """Returns a field that holds text, or "" if it is missing."""
        value = self.get(name)
        if type(value) is int:  # a quoted year, which a table has made a number
            return str(value)
        if not isinstance(value, str | None):
            raise BsfError(f"{self.where}: {name!r} must be a string, not {value!r:.60}.")
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        return (value or "").encode(errors="replace").decode()

    def offset(self, name: str) -> int | None:
        """Returns a whole number, or None. Spreadsheets and pandas write 4 as 4.0 or "4", and None as NaN."""
        word = as_word(self.get(name))
        if word in {"none", *NO_LABEL}:
            return None
        if not re.fullmatch(r"-?\d+", word):
            raise BsfError(f"{self.where}: a span's {name!r} must be a whole number, not {self.get(name)!r:.60}.")
        return int(word)

    def each(self, name: str) -> list["Record"]:
        """Returns the items of a list, or the values of an object. A table's cell may hold either as JSON."""
        items = decoded(self.get(name)) or []
        if not isinstance(items, list | dict):
            raise BsfError(f"{self.where}: {name!r} must be a list.")
        return [Record(item, self.where) for item in (items.values() if isinstance(items, dict) else items)]


Reader = Callable[[Record, Fields], MarkedText]


def read_whole_text(record: Record, fields: Fields) -> MarkedText:
    """Reads a text that has one label for all of it."""
    label = decoded(record.get(fields.label))
    if isinstance(label, list | dict):
        raise BsfError(
            f"{record.where}: {fields.label!r} must be one label, or a list of spans that each have a `start`, an "
            f"`end` and a `label`. It is {label!r:.60}."
        )
    text = record.text(fields.text).strip()
    return MarkedText(text, [Mark((0, len(text)), label)])


def read_spans(record: Record, fields: Fields, default_label: str | None = None) -> MarkedText:
    """Reads a text that has a list of spans. `default_label` is for a format that marks one class only."""
    text = record.text(fields.text)
    return MarkedText(text, _marks(record, fields.label, text, default_label))


def read_ragtruth(record: Record, fields: Fields) -> MarkedText:
    """Reads a response in which only the spans that are not supported are marked."""
    return read_spans(record, fields, default_label="not supported")


def _read_longfact(record: Record, fields: Fields) -> MarkedText:
    """Reads a conversation, whose last message is the annotated one."""
    turns = [turn.fields for turn in record.each(fields.text)]
    if not all(isinstance(turn, dict) for turn in turns):
        raise BsfError(f"{record.where}: each message must be an object with a `role` and a `content`.")
    *before, last = as_messages(turns, record.where) or [{}]
    text = Record(last, record.where).text("content")
    return MarkedText(text, _marks(record, fields.label, text), before)


def _read_factcheck(record: Record, fields: Fields) -> MarkedText:
    """Reads a response with a label for each sentence, which is "NA" if the sentence makes no claim."""
    sentences = []
    for sentence in record.each(fields.label):
        if sentence.fields:  # Parquet gives every record all the sentences that any has
            word = as_word(sentence.get("sentence_factuality_label", is_required=True))
            sentences.append((sentence.text("text"), None if word == "na" else word))
    text = record.text(fields.text)
    return MarkedText(text, _sentence_marks(text, sentences))


def _read_factscore(record: Record, fields: Fields) -> MarkedText:
    """Reads a biography with labels on facts. A sentence is not supported if any of its facts is not."""
    sentences = []
    for sentence in record.each(fields.label):
        labels = [fact.get("label", is_required=True) for fact in sentence.each("human-atomic-facts")]
        words = {"" if word in NO_LABEL else unabbreviated(word) for word in map(as_word, labels)}
        if others := words - {"not supported", "", "supported", "irrelevant"}:
            raise BsfError(f"{record.where}: a fact's label must be S, NS or IR, not {min(others)!r:.60}.")
        worst = next((word for word in ("not supported", "", "supported") if word in words), None)
        sentences.append((sentence.text("text"), worst))
    text = record.text(fields.text)
    return MarkedText(text, _sentence_marks(text, sentences))


# The data sets that have a form of their own, by the fields of their text and their labels.
DATA_SETS: dict[tuple[str, str], Reader] = {
    ("conversation", "annotations"): _read_longfact,
    ("response", "sentences"): _read_factcheck,
    ("output", "annotations"): _read_factscore,
}


def _marks(record: Record, field: str, text: str, default_label: str | None = None) -> list[Mark] | None:
    """Reads the list of spans under `field`."""
    if record.get(field) in (None, ""):
        return None
    marks = []
    for span in record.each(field) if text else ():
        if isinstance(span.fields, list) and len(span.fields) == 3:  # as doccano and spaCy write it
            span = Record(dict(zip(("start", "end", "label"), span.fields, strict=True)), span.where)
        if span.fields is None:
            marks.append(Mark(None, ""))
        else:
            label = span.get("label", is_required=default_label is None)
            marks.append(_mark(span, text, default_label if label is None else label))
    return marks


def _mark(span: Record, text: str, label: Any) -> Mark:
    """Places one span. Its quote is trusted above its offsets, which often count bytes, or another version's text."""
    start = span.offset("start")
    stop = span.offset("end")
    quote = span.text("text") or span.text("span")
    if not quote.strip():
        if start == stop:
            return Mark(None, label)
        if start is None or stop is None or not 0 <= start < stop <= len(text):
            raise BsfError(f"{span.where}: a span runs from {start} to {stop}, in a text of {len(text)} characters.")
        return Mark((start, stop), label)
    if start is None or start < 0:
        index = span.offset("index")
        return Mark(find_quote(text, quote, None if index is None or index < 0 else index), label)
    if stop is not None and stop <= len(text) and text[start:stop].lower().split() == quote.lower().split():
        return Mark((start, stop), label)
    return Mark(find_quote(text, quote, start), label, is_moved=stop is not None)


def _sentence_marks(text: str, sentences: Sequence[tuple[str, str | None]]) -> list[Mark] | None:
    """Places sentences that come in the text's order. One whose label is None makes no claim, and gets no mark."""
    marks = []
    reached = 0
    for sentence, label in sentences:
        if place := find_sentence(text, sentence, reached):
            reached = place[1]
        if label is not None:
            marks.append(Mark(place, label))
    return marks if sentences else None
