"""Documents from plain text, from records with text or a conversation, and from Hugging Face `datasets`."""

import dataclasses
import importlib.util
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import records, tokenized
from bsf_jax.formats.finding import find_files
from bsf_jax.formats.paths import PathLike

PLAIN_DOCUMENT_CHARACTERS = 2**16
DATASET = "dataset:"
_PLAIN = (".txt", ".text", ".md")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_ABOUT_A_DATASET = ("dataset_info.json", "dataset_dict.json", "state.json")  # what `save_to_disk` adds
_CONVERSATIONS = ("messages", "conversation", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}
_OPEN_FILES = 64

Messages = list[dict[str, Any]]
Template = Callable[[Messages], str]


@dataclasses.dataclass(frozen=True)
class Document:
    text: str
    origin: str  # file name and line
    fields: dict[str, Any]  # the rest of its record
    is_chat: bool = False  # a template wrote the text, so its special tokens are meant
    # Only for data that is already tokenized, whose text is "".
    token_ids: Int[np.ndarray, " T"] | None = dataclasses.field(default=None, compare=False)


def find_text_files(patterns: Sequence[PathLike]) -> list[Path | str]:
    """Files, and the names of data sets as they were given."""

    def is_text(path: Path) -> bool:
        return records.suffix_of(path) in records.SUFFIXES + _PLAIN and path.name not in _ABOUT_A_DATASET

    names = [name for name in patterns if isinstance(name, str) and name.startswith(DATASET)]
    files = find_files([path for path in patterns if path not in names], is_text, "text or tables")
    for path in files:
        if records.suffix_of(path) in _SPREADSHEETS:
            raise BsfError(f"{path} is a spreadsheet. Save it as CSV.")
    return [*files, *names]


def read_file(
    path: Path | str, text_field: str, template: Template | None, counts: left_out.Counts
) -> Iterator[Document]:
    """Yields the documents of one file or data set, in order. What it passes over is added to `counts`."""
    for document in _read(path, text_field, template):
        if document.text.strip() or (document.token_ids is not None and len(document.token_ids)):
            yield document
        else:
            counts.add("document", "no text", document.origin)


def read_documents(
    files: Sequence[Path | str], text_field: str = "text", template: Template | None = None
) -> Iterator[Document]:
    """Takes a document from each file in turn, so that a reader who stops early has sampled many files."""
    scattered = sorted(files, key=lambda path: (zlib.crc32(bytes(Path(Path(path).name))), Path(path)))
    for first in range(0, len(scattered), _OPEN_FILES):
        readers = [
            (document for document in _read(path, text_field, template) if document.text.strip())
            for path in scattered[first : first + _OPEN_FILES]
        ]
        for turn in itertools.zip_longest(*readers):
            yield from filter(None, turn)


def as_messages(turns: Any, where: str) -> Messages:
    """From `role` and `content`, or from ShareGPT's `from` and `value`."""
    messages = []
    for turn in turns:
        keys = records.key_in(turn, "role", "from"), records.key_in(turn, "content", "value")
        if not all(keys) or not isinstance(turn[keys[1]], str):
            raise BsfError(f"{where}: each message must have a `role`, and a `content` that is a string.")
        role = str(turn[keys[0]]).lower()
        messages.append({"role": _ROLES.get(role, role), "content": turn[keys[1]]})
    return messages


def _read(path: Path | str, text_field: str, template: Template | None) -> Iterator[Document]:
    if isinstance(path, str):
        numbered, name = enumerate(_dataset(path), start=1), path
    elif records.suffix_of(path) in records.SUFFIXES:
        numbered, name = records.read_records(path, [text_field]), path.name  # type: ignore[assignment]
    else:
        yield from _passages(path)
        return
    for number, record in numbered:
        key = records.key_in(record, text_field, *((*_CONVERSATIONS, tokenized.FIELD) if text_field == "text" else ()))
        if key and tokenized.holds_token_ids(record[key]):
            token_ids, fields = tokenized.unpadded_ids(record.pop(key), record, f"{path}, record {number}")
            yield Document("", f"{name}:{number}", fields, token_ids=token_ids)
            continue
        text, is_chat = _pop_text(record, text_field, template, f"{path}, record {number}")
        # JSON can spell half a surrogate pair, which no tokenizer accepts.
        yield Document(text.encode(errors="replace").decode(), f"{name}:{number}", record, is_chat)


def _passages(path: Path) -> Iterator[Document]:
    """A plain file is one document, or several if it is long: each cut is at the next line end."""
    line = 1
    with records.open_text(path) as file:
        while text := file.read(PLAIN_DOCUMENT_CHARACTERS) + file.readline(PLAIN_DOCUMENT_CHARACTERS):
            if "\0" in text:
                raise BsfError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
            yield Document(text.strip("\n"), f"{path.name}:{line}", {})
            line += text.count("\n")


def _pop_text(record: dict[str, Any], text_field: str, template: Template | None, where: str) -> tuple[str, bool]:
    key = records.key_in(record, text_field, *(_CONVERSATIONS if text_field == "text" else ()))
    if key is None:
        raise BsfError(
            f"{where} has no field {text_field!r}. Its fields are {list(record)}: name the one with the text."
        )
    text = record.pop(key)
    if template and text and isinstance(text, list) and all(isinstance(turn, dict) for turn in text):
        messages = as_messages(text, where)
        try:
            return template(messages), True
        except BsfError as error:
            raise BsfError(f"{where}: {error}") from None
    if not isinstance(text, str | None) and text != []:
        raise BsfError(f"{where}: {key!r} must be a string or a list of messages, not {type(text).__name__}.")
    return text or "", False


def _dataset(name: str) -> Iterator[dict[str, Any]]:
    """`dataset:NAME`, `dataset:NAME:SUBSET` or `dataset:NAME:SUBSET:SPLIT`, streamed."""
    if not importlib.util.find_spec("datasets"):
        raise BsfError(f"{name} needs the `datasets` package: install bsf-jax with its `datasets` extra.")

    import datasets

    path, subset, split, *_ = [*name.removeprefix(DATASET).split(":"), "", ""]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would tell a counter, even about local files
    try:
        yield from datasets.load_dataset(path, subset or None, split=split or "train", streaming=True)
    except Exception as error:  # each of its readers fails in its own way
        raise BsfError(f"Cannot read {name}: {cause_of(error)}") from error
