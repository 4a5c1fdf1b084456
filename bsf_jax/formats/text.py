"""Documents from plain text and JSON Lines, gzipped or not."""

import dataclasses
import functools
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, find_files

PLAIN_DOCUMENT_CHARACTERS = 2**16
MAX_LINE_CHARACTERS = 2**25
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_PLAIN = (".txt", ".text", ".md")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_OPEN_FILES = 64


@dataclasses.dataclass(frozen=True)
class Document:
    text: str
    origin: str  # file name and line
    fields: dict[str, Any]  # the rest of a JSON record


def find_text_files(patterns: Sequence[PathLike]) -> list[Path]:
    files = find_files(patterns, lambda path: _suffix(path) in _JSON_LINES + _PLAIN, "text or JSON Lines files")
    for path in files:
        if _suffix(path) in _TABLES:
            raise BsfError(f"{path} is a table. Text must come as plain files or JSON Lines.")
    return files


def read_documents(files: Sequence[Path], text_field: str = "text") -> Iterator[Document]:
    """Takes a document from each file in turn, so that a reader who stops early has sampled many files."""
    scattered = sorted(files, key=lambda path: (zlib.crc32(bytes(Path(path.name))), path))
    for first in range(0, len(scattered), _OPEN_FILES):
        readers = [_read_file(path, text_field) for path in scattered[first : first + _OPEN_FILES]]
        for turn in itertools.zip_longest(*readers):
            yield from filter(None, turn)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, text_field: str) -> Iterator[Document]:
    opener: Any = functools.partial(gzip.open, mode="rt") if path.suffix.lower() == ".gz" else io.TextIOWrapper
    try:
        with path.open("rb") as raw, opener(raw, encoding="utf-8-sig") as file:
            documents = _records(file, path, text_field) if _suffix(path) in _JSON_LINES else _passages(file, path)
            yield from (document for document in documents if document.text.strip())
    except UnicodeDecodeError:
        raise BsfError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BsfError(f"{path} is truncated or damaged: {error}") from None


def _passages(file: IO[str], path: Path) -> Iterator[Document]:
    """A plain file is one document, or several if it is long: each cut is at the next line end."""
    line = 1
    while text := file.read(PLAIN_DOCUMENT_CHARACTERS) + file.readline(PLAIN_DOCUMENT_CHARACTERS):
        if "\0" in text:
            raise BsfError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
        yield Document(text.strip("\n"), f"{path.name}:{line}", {})
        line += text.count("\n")


def _records(file: IO[str], path: Path, text_field: str) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
        where = f"{path}, line {number}"
        if len(line) > MAX_LINE_CHARACTERS:
            raise BsfError(f"{where} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        if line.strip():
            record = _parse_record(line, where)
            yield Document(_pop_text(record, text_field, where), f"{path.name}:{number}", record)


def _parse_record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise BsfError(f"{where} is not JSON ({cause}). Each line must hold one whole object.") from None
    if not isinstance(record, dict):
        raise BsfError(f"{where} is not a JSON object. Each line must hold one whole object.")
    return record


def _pop_text(record: dict[str, Any], text_field: str, where: str) -> str:
    keys = (
        [text_field] if text_field in record else [key for key in record if key.strip().lower() == text_field.lower()]
    )
    if len(keys) != 1:
        raise BsfError(
            f"{where} has no field {text_field!r}. Its fields are {list(record)}: name the one with the text."
        )
    text = record.pop(keys[0])
    if not isinstance(text, str | None):
        raise BsfError(f"{where}: {keys[0]!r} must be a string, not {type(text).__name__}.")
    # JSON can spell half a surrogate pair, which no tokenizer accepts.
    return (text or "").encode(errors="replace").decode()
