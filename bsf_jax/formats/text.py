"""Documents from plain text, from records with text, a conversation or token ids, and from Hugging Face `datasets`."""

import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import conversations, opening, records, tokenized
from bsf_jax.formats.conversations import Messages as Messages
from bsf_jax.formats.conversations import Template
from bsf_jax.formats.conversations import as_messages as as_messages
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.paths import PathLike

PLAIN_DOCUMENT_CHARACTERS = 2**16
DATASET = "dataset:"
_PLAIN = (".txt", ".text", ".md")
_PLAIN_IF_NAMED = (".markdown", ".py", ".raw", ".rst", ".tex", ".tokens")  # in a folder, these are seldom its data
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


@dataclasses.dataclass(frozen=True)
class Document:
    """One text for the model to read, and where it came from."""

    text: str
    origin: str  # file name and line
    fields: dict[str, Any]  # the rest of its record
    is_chat: bool = False  # a template wrote the text, so its special tokens are meant
    # Only for data that is already tokenized, whose text is "".
    token_ids: Int[np.ndarray, " T"] | None = dataclasses.field(default=None, compare=False)


def find_text_files(patterns: Sequence[PathLike]) -> list[Path | str]:
    """Returns files, and the names of data sets as they were given. A file whose suffix is unknown is refused."""
    suffixes = records.SUFFIXES + _PLAIN
    names = [name for name in patterns if isinstance(name, str) and name.startswith(DATASET)]
    paths = [path for path in patterns if path not in names]
    files = find_files(paths, lambda path: opening.suffix_of(path) in suffixes, "text or tables", train_only=True)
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
    path: Path | str, text_field: str, template: Template | None, counts: left_out.Counts
) -> Iterator[Document]:
    """Yields the documents of one file or data set, in order. What it passes over is added to `counts`."""
    is_empty = True
    for document in _read(path, text_field, template, counts):
        is_empty = False
        if document.text.strip() or (document.token_ids is not None and len(document.token_ids)):
            yield document
        else:
            counts.add("document", "no text", document.origin)
    if is_empty:
        counts.add("file", "empty", str(path))


def _read(path: Path | str, text_field: str, template: Template | None, counts: left_out.Counts) -> Iterator[Document]:
    if not isinstance(path, str) and opening.suffix_of(path) not in records.SUFFIXES:
        yield from _passages(path)
        return
    names = [text_field]
    if text_field == "text":  # the default, which also finds conversations and token ids
        names += [*conversations.FIELDS, tokenized.FIELD]
    from_arrow = isinstance(path, str) or opening.suffix_of(path) in records.COLUMNAR
    for number, record in _records(path, names, counts):
        origin = f"{path if isinstance(path, str) else path.name}:{number}"
        where = f"{path}, record {number}"
        key, value = _pop_text(record, names, where)
        text = ""
        token_ids = None
        turns = None
        if _is_blank(value):
            pass  # `read_file` counts it
        elif tokenized.holds_token_ids(key, value):
            token_ids, record = tokenized.unpadded_ids(value, record, where)
        elif template and (turns := _turns(key, value, where)) is not None:
            if turns:
                text = conversations.render_record(turns, record, template, from_arrow, counts, where)
        elif isinstance(value, str):
            text = value
        else:
            raise BsfError(
                f"{where}: {key!r} must be a string, a list of messages that each have a `role`, "
                f"or a list of token ids. It is {value!r:.60}."
            )
        fields = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in record.items()}
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        yield Document(text.encode(errors="replace").decode(), origin, fields, bool(turns), token_ids)


def _records(path: Path | str, names: Sequence[str], counts: left_out.Counts) -> records.Numbered:
    if isinstance(path, str):
        return enumerate(_dataset(path), start=1)
    if opening.suffix_of(path) in records.COLUMNAR:
        from bsf_jax.formats import columnar

        return enumerate(columnar.read_rows(path, integers_as_arrays=True), start=1)
    return records.read_records(path, names, counts)


def _pop_text(record: dict[str, Any], names: Sequence[str], where: str) -> tuple[str, Any]:
    """Takes out the first of the fields `names` that is not blank. A table of mixed records has them all."""
    blank = None
    for name in names:
        if key := records.key_in(record, name):
            if not _is_blank(record[key]):
                return key, record.pop(key)
            blank = key
    if blank is None:
        raise BsfError(f"{where} has no field {names[0]!r}. Its fields are {list(record)}: name the one with the text.")
    return blank, None


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | np.ndarray) and len(value) == 0)


def _turns(key: str, value: Any, where: str) -> Messages | None:
    name = key.strip().lower()
    if name == "text" and isinstance(value, str):  # a document may be about JSON
        return None
    return conversations.turns_in(value, name in conversations.FIELDS, where)


def _passages(path: Path) -> Iterator[Document]:
    """Yields a plain file as one document, or as several if it is long. Each cut is at the end of a line."""
    line = 1
    with opening.open_text(path) as file:
        while text := file.read(PLAIN_DOCUMENT_CHARACTERS) + file.readline(PLAIN_DOCUMENT_CHARACTERS):
            if "\0" in text:
                raise BsfError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
            yield Document(text.strip("\n"), f"{path.name}:{line}", {})
            line += text.count("\n")


def _dataset(name: str) -> Iterator[dict[str, Any]]:
    """Streams the records of `dataset:NAME`, `dataset:NAME:SUBSET` or `dataset:NAME:SUBSET:SPLIT`."""
    if not importlib.util.find_spec("datasets"):
        raise BsfError(f"{name} needs the `datasets` package: install bsf-jax with its `datasets` extra.")

    import datasets

    path, subset, split, *_ = [*name.removeprefix(DATASET).split(":"), "", ""]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each use over the network, even of local files
    try:
        yield from datasets.load_dataset(path, subset or None, split=split or "train", streaming=True)
    except Exception as error:  # each of its readers fails in its own way
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        raise BsfError(f"Cannot read {name}: {cause_of(error)}") from error
