"""Records from JSON Lines, CSV, Parquet and Arrow files. Each comes with its line, or its row, counted from 1."""

import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bsf_jax.errors import BsfError, cause_of

MAX_LINE_CHARACTERS = 2**25
JSON_LINES, DELIMITED, COLUMNAR = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = JSON_LINES + DELIMITED + COLUMNAR
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20

Numbered = Iterator[tuple[int, dict[str, Any]]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def key_in(record: Any, *names: str) -> str | None:
    """The record's key for the first of `names` that it has, in any letter case."""
    for name in names:
        keys = [name] if name in record else [key for key in record if key.strip().lower() == name.lower()]
        if len(keys) == 1:
            return keys[0]
    return None


def read_records(path: Path, columns: Sequence[str]) -> Numbered:
    """A table's header is the first line that names one of `columns`."""
    if suffix_of(path) in COLUMNAR:
        yield from enumerate(_columnar(path), start=1)
        return
    with open_text(path) as file:
        yield from _delimited(file, path, columns) if suffix_of(path) in DELIMITED else _json_lines(file, path)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    opener: Any = functools.partial(gzip.open, mode="rt") if path.suffix.lower() == ".gz" else io.TextIOWrapper
    try:
        with path.open("rb") as raw, opener(raw, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise BsfError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BsfError(f"{path} is truncated or damaged: {error}") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise BsfError(f"{path}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield line


def _json_lines(file: IO[str], path: Path) -> Numbered:
    advice = "Each line must hold one whole object."
    for number, line in enumerate(_lines(file, path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BsfError(f"{path}, line {number} is not JSON ({getattr(error, 'msg', error)}). {advice}") from None
        if not isinstance(record, dict):
            raise BsfError(f"{path}, line {number} is not a JSON object. {advice}")
        yield number, record


def _delimited(file: IO[str], path: Path, columns: Sequence[str]) -> Numbered:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(file, path)
    skipped, separator, header = _find_header(lines, path, columns)
    rows, number = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True), skipped + 1
    try:
        for row in rows:
            if any(map(str.strip, row[len(header) :])):
                raise BsfError(
                    f"{path}, line {number} has {len(row)} cells, and the header has {len(header)}. "
                    f"Put quotes around cells that hold {separator!r}."
                )
            if any(map(str.strip, row)) and list(map(str.strip, row)) != header:
                yield number, {name: cell for name, cell in itertools.zip_longest(header, row, fillvalue="") if name}
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise BsfError(f"{path}, line {number} has a stray quotation mark ({error}).") from None


def _find_header(lines: Iterator[str], path: Path, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its line, its separator and its names. A title may stand above it."""
    separators, first = ("\t" if suffix_of(path) == ".tsv" else "") + _SEPARATORS, ""
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), start=1):
        first = first or line.strip()
        for separator in separators:
            header = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            if key_in(header, *columns):
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise BsfError(f"{path} has two columns named {repeated[0]!r}.")
                return number, separator, header
    raise BsfError(f"{path} has no column {columns[0]!r}. Its first line is {first[:200]!r}.")


def _columnar(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            is_parquet = suffix_of(path) == ".parquet"
            batches = (
                pyarrow.parquet.ParquetFile(file).iter_batches(256) if is_parquet else pyarrow.ipc.open_stream(file)
            )
            for batch in batches:
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise BsfError(f"{path} is truncated or damaged: {cause_of(error)}") from None
