"""Documents from plain text, from records with text, a conversation or token ids, and from Hugging Face `datasets`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document
from bsf_jax.formats.listing import listed
from bsf_jax.formats.paths import PathLike
from bsf_jax.readers import conversations, hub_datasets, opening, records, tokenized
from bsf_jax.readers.conversations import Messages, RefusedChat, Template
from bsf_jax.readers.finding import find_files
from bsf_jax.readers.hub_datasets import DATASET
from bsf_jax.readers.stretches import Stretch

PLAIN_DOCUMENT_CHARACTERS = 2**16
REFUSED = "the chat template refuses it"
_REFUSALS_TO_GIVE_UP = 1000
_PLAIN = (".txt", ".text", ".md")
_PLAIN_IF_NAMED = (".markdown", ".py", ".raw", ".rst", ".tex", ".tokens")  # in a folder, these are seldom its data
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


def find_text_files(patterns: Sequence[PathLike], train_only: bool = True) -> list[Path | str]:
    """Returns files, and the names of data sets as they were given. A file whose suffix is unknown is refused."""
    suffixes = records.SUFFIXES + _PLAIN
    names = [name for name in patterns if isinstance(name, str) and name.startswith(DATASET)]
    paths = [path for path in patterns if path not in names]
    files = find_files(paths, lambda path: opening.suffix_of(path) in suffixes, "text or tables", train_only)
    for path in files:
        if opening.suffix_of(path) in _SPREADSHEETS:
            raise BsfError(f"{path} is a spreadsheet. Save it as CSV.")
        if opening.suffix_of(path) not in suffixes + _PLAIN_IF_NAMED:
            raise BsfError(
                f"{path} has no suffix that says its format. Rename it, or link to it, with one of "
                f"{', '.join(suffixes)}. One of {', '.join(opening.COMPRESSIONS)} may follow."
            )
    return [*files, *names]


def read_file(
    source: Path | str | Stretch,
    text_field: str,
    template: Template | None,
    counts: left_out.Counts,
    separators: Sequence[str] = (),
) -> Iterator[Document]:
    """Yields the documents of a file, a data set or a stretch of either, in order.

    What it passes over is added to `counts`. A long plain file is cut before one of `separators`, where it has any.
    """
    stretch = source if isinstance(source, Stretch) else Stretch(source)
    is_empty = True
    for document in _read(stretch, text_field, template, counts, separators):
        is_empty = False
        if document is None:
            continue
        if document.text.strip() or (document.token_ids is not None and len(document.token_ids)):
            yield document
        else:
            counts.add("document", "no text", document.origin)
    if is_empty and stretch.part is None:
        counts.add("file", "empty", str(stretch))


def passages(file: IO[str], separators: Sequence[str] = ()) -> Iterator[str]:
    """Yields a text whole, or in passages if it is long. Each cut is before a separator, or else at a line's end."""
    rest = ""
    while text := rest + file.read(PLAIN_DOCUMENT_CHARACTERS) + file.readline(PLAIN_DOCUMENT_CHARACTERS):
        last_separator = max((text.rfind(separator) for separator in separators), default=-1)
        stop = last_separator if last_separator > 0 else len(text)
        yield text[:stop]
        rest = text[stop:]


def _read(
    stretch: Stretch, text_field: str, template: Template | None, counts: left_out.Counts, separators: Sequence[str]
) -> Iterator[Document | None]:
    """Yields a document for each record, or None for a conversation that the template refuses."""
    if not isinstance(stretch.file, str) and stretch.suffix not in records.SUFFIXES:
        yield from _plain_documents(stretch, separators)
        return
    names = [text_field]
    if text_field == "text":  # the default, which also finds conversations and token ids
        names += [*conversations.FIELDS, tokenized.FIELD]
    refused = 0
    for count, (number, record) in enumerate(_records(stretch, names, counts), start=1):
        try:
            yield _document_of(record, stretch, number, names, template, counts)
        except RefusedChat as refusal:
            counts.add("conversation", REFUSED, str(refusal).rstrip("."))
            refused += 1
            if refused >= _REFUSALS_TO_GIVE_UP:  # so that a vast corpus is not read in vain
                check_few_refused(refused, count, str(refusal))
            yield None


def check_few_refused(refused: int, records_read: int, first: str) -> None:
    """Raises if the chat template refused most of the records. `first` names one, with the template's reason."""
    if 2 * refused > records_read:
        raise BsfError(f"The chat template refuses {refused:,} of the {records_read:,} records read, such as {first}")


def _document_of(
    record: dict[str, Any],
    stretch: Stretch,
    number: int,
    names: Sequence[str],
    template: Template | None,
    counts: left_out.Counts,
) -> Document:
    where = f"{stretch}, record {number}"
    key, value = _pop_text(record, names, where)
    has_mask = record.get(tokenized.MASK) is not None
    text = ""
    token_ids = None
    turns = None
    if _is_blank(value):
        pass  # `read_file` counts it
    elif tokenized.holds_token_ids(key, value):
        token_ids, record = tokenized.unpadded_ids(value, record, where)
    elif template and (turns := _turns(key, value, where)) is not None:
        if turns:
            from_arrow = isinstance(stretch.file, str) or stretch.suffix in records.COLUMNAR
            text = conversations.render_record(turns, record, template, from_arrow, counts, where)
    elif isinstance(value, str):
        text = value
    else:
        raise BsfError(
            f"{where}: {key!r} must be a string, a list of messages that each have a `role`, "
            f"or a list of token ids. It is {value!r:.60}."
        )
    fields = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in record.items()}
    text = text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer accepts
    has_mask = has_mask and token_ids is not None
    return Document(text, f"{stretch.name}:{number}", fields, bool(turns), token_ids, has_mask)


def _records(stretch: Stretch, names: Sequence[str], counts: left_out.Counts) -> records.Numbered:
    if isinstance(stretch.file, str):
        yield from enumerate(hub_datasets.read_rows(stretch.file, stretch.part), start=1)
    elif stretch.suffix in records.COLUMNAR:
        from bsf_jax.readers import columnar

        rows = columnar.read_rows(stretch.file, integers_as_arrays=True, row_groups=stretch.part)
        yield from enumerate(rows, start=1)
    elif stretch.part is None:
        yield from records.read_records(stretch.file, names, counts)
    else:
        with opening.open_text(stretch.file, stretch.part) as file:
            yield from records.json_lines(file, str(stretch), counts)


def _pop_text(record: dict[str, Any], names: Sequence[str], where: str) -> tuple[str, Any]:
    """Takes out the first of the fields `names` that is not blank. A table of mixed records has them all."""
    blank = None
    for name in names:
        if key := records.key_in(record, name):
            if not _is_blank(record[key]):
                return key, record.pop(key)
            blank = key
    if blank is None:
        raise BsfError(
            f"{where} has no field {names[0]!r}. Its fields are {listed(record)}: name the one with the text."
        )
    return blank, None


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | np.ndarray) and len(value) == 0)


def _turns(key: str, value: Any, where: str) -> Messages | None:
    name = key.strip().lower()
    if name == "text" and isinstance(value, str):  # a document may be about JSON
        return None
    return conversations.turns_in(value, name in conversations.FIELDS, where)


def _plain_documents(stretch: Stretch, separators: Sequence[str]) -> Iterator[Document]:
    assert not isinstance(stretch.file, str)
    line = 1
    with opening.open_text(stretch.file, stretch.part) as file:
        for text in passages(file, separators):
            if "\0" in text:
                raise BsfError(f"{stretch.file} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
            yield Document(text.strip("\n"), f"{stretch.name}:{line}", {})
            line += text.count("\n")
