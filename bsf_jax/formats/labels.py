"""Answers whose spans are labelled as supported or not, from five formats. A record's fields tell which it is."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.formats import records
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.text import Messages, as_messages

LEFT_OUT, FILLER, SUPPORTED, NOT_SUPPORTED = -1, 0, 1, 2  # where spans overlap, the last two win, and the later of them
_WORDS = {
    **dict.fromkeys(("supported", "s", "true", "1", "1.0", "yes"), SUPPORTED),
    **dict.fromkeys(("not supported", "unsupported", "ns", "false", "0", "0.0", "no"), NOT_SUPPORTED),
    **dict.fromkeys(("insufficient information", "unknown"), LEFT_OUT),
    **dict.fromkeys(("irrelevant", "ir"), FILLER),
}
_GAP = r"(?:\s|\[\d+\])*"  # FActScore's sentences leave out citation marks, and some white space


class Span(NamedTuple):
    start: int
    stop: int
    label: int


@dataclasses.dataclass(frozen=True)
class Answer:
    before: Messages  # empty for a bare statement
    text: str
    spans: list[Span]
    group: str  # a split keeps those of one group together
    origin: str  # file name and line


@dataclasses.dataclass
class Labelled:
    answers: list[Answer] = dataclasses.field(default_factory=list)
    unplaced: list[str] = dataclasses.field(default_factory=list)  # the origin of each span that is not in its answer
    unannotated: int = 0


def read_labels(patterns: Sequence[PathLike], group_by: str | None = None) -> Labelled:
    """Without `group_by`, a group is a topic, or a source, or else a prompt or a statement."""
    labelled = Labelled()
    paths = find_files(patterns, lambda path: records.suffix_of(path) in records.SUFFIXES, "labels")
    repeated = collections.Counter(path.name for path in paths)
    for path in paths:
        name, groups_found = path.name if repeated[path.name] == 1 else str(path), 0
        for number, fields in records.read_records(path, ["statement"]):
            record = _Record(fields, f"{path}, line {number}")
            before, text, spans = _parse(record)
            if spans is None:
                labelled.unannotated += 1
                continue
            placed = [span for span in spans if span]
            labelled.unplaced += [f"{name}:{number}"] * (len(spans) - len(placed))
            group = record.get(*([group_by] if group_by else ["topic", "source_id"]))
            groups_found += group is not None
            group = str(group).strip().lower() if group not in (None, "") else before[-1]["content"] if before else text
            labelled.answers.append(Answer(before, text, placed, group, f"{name}:{number}"))
        if group_by and not groups_found:
            raise BsfError(f"{path} has no field {group_by!r} to group by.")
    if not labelled.answers:
        raise BsfError(f"{', '.join(map(str, map(Path, patterns)))} holds no labelled answer.")
    return labelled


@dataclasses.dataclass(frozen=True)
class _Record:
    fields: Any
    where: str

    def get(self, *names: str) -> Any:
        if not isinstance(self.fields, dict):
            raise BsfError(f"{self.where}: {self.fields!r} should be an object with a field {names[0]!r}.")
        return self.fields.get(records.key_in(self.fields, *names))

    def text(self, *names: str) -> str:
        if not isinstance(value := self.get(*names), str):
            raise BsfError(f"{self.where}: {names[0]!r} must be a string, not {value!r}.")
        return value.encode(errors="replace").decode()

    def each(self, name: str) -> list["_Record"]:
        if not isinstance(items := self.get(name) or [], list):
            raise BsfError(f"{self.where}: {name!r} must be a list.")
        return [_Record(item, self.where) for item in items]

    @property
    def label(self) -> int:
        if (word := re.sub(r"[\s_-]+", " ", str(self.get("label")).strip().lower())) not in _WORDS:
            raise BsfError(f"{self.where}: the label {self.get('label')!r} is not one of {', '.join(_WORDS)}.")
        return _WORDS[word]


def _parse(record: _Record) -> tuple[Messages, str, Sequence[Span | None] | None]:
    """A span that cannot be placed is None, and so are the spans of an answer that was never annotated."""
    prompt = record.get("prompt", "input")
    asked = [{"role": "user", "content": record.text("prompt", "input")}] if prompt else []
    if record.get("statement") is not None:
        text = record.text("statement").strip()
        return [], text, [Span(0, len(text), record.label)] if text else None
    if record.get("answer") is not None:
        text = record.text("answer")
        spans = [_placed(each, text, each.label) for each in record.each("spans")]
        return asked, text, None if record.get("spans") is None else spans
    if record.get("conversation"):
        *before, last = as_messages(
            [each.fields for each in record.each("conversation") if each.get("role", "from")], record.where
        ) or [{"content": ""}]
        spans = [_placed(each, last["content"], each.label) for each in record.each("annotations")]
        return before, last["content"], None if record.get("annotations") is None else spans
    if record.get("response") is not None and record.get("labels") is not None:
        text = record.text("response")
        return asked, text, [_placed(each, text, NOT_SUPPORTED) for each in record.each("labels")]
    if record.get("output") is not None:
        text = record.text("output")
        return asked, text, list(_sentences(record, text)) if record.get("annotations") else None
    raise BsfError(
        f"{record.where} is in no format that is known. It needs `statement`, `answer`, `conversation`, `output`, "
        f"or `response` and `labels`, and it has {list(record.fields)}."
    )


def _placed(span: _Record, text: str, label: int) -> Span | None:
    start, stop = span.get("start"), span.get("end")
    if start is not None or stop is not None:
        if not (isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= len(text)):
            raise BsfError(
                f"{span.where}: a span runs from {start!r} to {stop!r}, in a text of {len(text)} characters."
            )
        return Span(start, stop, label)
    quoted, hint = span.text("text", "span").strip(), span.get("index")
    if hint is not None and not (isinstance(hint, int) and 0 <= hint <= len(text)):
        raise BsfError(f"{span.where}: a span has the index {hint!r}, in a text of {len(text)} characters.")
    starts = [match.start() for match in re.finditer(re.escape(quoted), text)] if quoted else []
    if not starts or (len(starts) > 1 and hint is None):
        return None
    start = min(starts, key=lambda place: abs(place - (hint or 0)))
    return Span(start, start + len(quoted), label)


def _sentences(record: _Record, text: str) -> Iterator[Span | None]:
    """A sentence is not supported if any of its facts is not."""
    place = 0
    for sentence in record.each("annotations"):
        label = max((fact.label for fact in sentence.each("human-atomic-facts")), default=FILLER)
        pattern = re.compile(_GAP.join(map(re.escape, re.sub(_GAP, "", sentence.text("text")))))
        match = pattern.search(text, place) or pattern.search(text)
        place = match.end() if match else place
        if label != FILLER:
            yield Span(*match.span(), label) if match and match[0] else None
