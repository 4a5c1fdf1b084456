"""Records from JSON, JSON Lines, CSV, TSV, Parquet and Arrow files. Each comes with its line or row, counted from 1."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers.opening import open_text, suffix_of

MAX_LINE_CHARACTERS = 2**25
JSON_LINES = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow", ".feather")
SUFFIXES = JSON_LINES + DELIMITED + COLUMNAR
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_JSON_READ_CHARACTERS = 2**16
_JSON_DECODER = json.JSONDecoder()
_BETWEEN_OBJECTS = re.compile(r"\s*,?\s*")

Numbered = Iterator[tuple[int, dict[str, Any]]]
_Rows = Iterator[tuple[int, list[str]]]  # each row's cells, after the number of lines that it takes


class NoHeader(BsfError):
    """No line of a table names a column that was asked for."""


def key_in(record: Any, *names: str) -> str | None:
    """Returns the record's key for the first of `names` that it has, in any letter case."""
    for name in names:
        keys = [name] if name in record else [key for key in record if key.strip().lower() == name.lower()]
        if len(keys) == 1:
            return keys[0]
    return None


def read_records(
    path: Path, columns: Sequence[str], counts: left_out.Counts | None = None, fewest_columns: int = 1
) -> Numbered:
    """Yields a file's records. A table's header is the first line that names one of `columns`.

    A line with fewer than `fewest_columns` names is not the header, so a title may be one of `columns`.
    The lines that it passes over are added to `counts`. Without `counts`, it reports them itself.
    """
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise BsfError(f"{path} has the suffix {suffix!r}, which is not read. Save it as one of {listed(SUFFIXES)}.")
    if suffix in COLUMNAR:
        from bsf_jax.readers import columnar

        yield from enumerate(columnar.read_rows(path), start=1)
        return
    counting = contextlib.nullcontext(counts) if counts else left_out.Counts()
    with counting as counts, open_text(path) as file:
        if suffix in DELIMITED:
            yield from _table(file, path, columns, counts, fewest_columns)
        elif suffix == ".json":
            yield from _json_file(file, path)
        else:
            yield from json_lines(file, path, counts)


def _lines(file: IO[str], path: Path | str) -> Iterator[str]:
    """Yields the file's lines, and refuses one that is too long before it is all in memory."""
    number = 0
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise BsfError(f"{path}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield line


def json_lines(file: IO[str], path: Path | str, counts: left_out.Counts) -> Numbered:
    """Yields the object on each line of an open file. `path` names it in messages."""
    advice = "Each line must hold one whole object. A list of objects, or objects of many lines, go in a .json file."
    for number, line in enumerate(_lines(file, path), start=1):
        if not line.strip():
            counts.add("line", "empty", f"{path}:{number}")
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BsfError(f"{path}, line {number} is not JSON ({getattr(error, 'msg', error)}). {advice}") from None
        if not isinstance(record, dict):
            raise BsfError(f"{path}, line {number} is not a JSON object. {advice}")
        yield number, record


def _json_file(file: IO[str], path: Path) -> Numbered:
    """Yields the objects of a list, numbered by their place in it, or objects one after another, by their line.

    It holds one at a time, since a file may be gigabytes. ijson would refuse NaN and large ids, which Python writes.
    """
    text = file.read(_JSON_READ_CHARACTERS)
    is_list = text.lstrip().startswith("[")
    text = text.replace("[", " ", 1) if is_list else text
    places = itertools.count(1)
    line = 1
    start = 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, start)
        assert gap  # it may be empty
        line += gap[0].count("\n")
        start = gap.end()
        try:
            record, stop = _JSON_DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            text = text[start:]
            start = 0
            cause = getattr(error, "msg", str(error))
            if is_list and text.startswith("]"):
                cause = "there is more after the end of its list"
            if len(text) > MAX_LINE_CHARACTERS:
                cause += f", in the {MAX_LINE_CHARACTERS:,} characters that one record may take"
            elif more := file.read(max(len(text), _JSON_READ_CHARACTERS)):
                text += more
                continue
            elif text.strip() == ("]" if is_list else ""):
                return
            raise BsfError(f"{path}, line {line} is not JSON ({cause}).") from None
        if not isinstance(record, dict):
            raise BsfError(f"{path}, line {line}: each record must be an object, not {record!r:.40}.")
        yield next(places) if is_list else line, record
        line += text.count("\n", start, stop)
        start = stop


def _table(file: IO[str], path: Path, columns: Sequence[str], counts: left_out.Counts, fewest_columns: int) -> Numbered:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(file, path)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not top:
        return
    number, separator = _find_header(top, path, columns, fewest_columns)
    header_line = top[number - 1]
    header = _cells(header_line, separator)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise BsfError(f"{path} has two columns named {repeated[0]!r:.60}.")
    lines = itertools.chain(top[number:], lines)
    counts.add("line", "above a table's header", f"{path}:1", count=number - 1)
    # A writer that quotes the header quotes the other cells as CSV does.
    is_tsv = suffix_of(path) == ".tsv" and separator == "\t" and '"' not in header_line
    number += 1
    try:
        rows = _tsv_rows(lines, len(header)) if is_tsv else _csv_rows(lines, separator)
        for line_count, row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise BsfError(
                    f"{path}, line {number} has {len(row)} cells, and the header has {len(header)}. "
                    f"Put quotes around cells that hold {separator!r}."
                )
            if not any(cells):
                counts.add("line", "empty", f"{path}:{number}")
            elif cells == header:
                counts.add("line", "a table's header again", f"{path}:{number}")
            else:
                yield number, {name: cell for name, cell in itertools.zip_longest(header, row, fillvalue="") if name}
            number += line_count
    except csv.Error as error:
        raise BsfError(f"{path}, line {number} has a stray quotation mark ({error}).") from None


def _find_header(top: list[str], path: Path, columns: Sequence[str], fewest_columns: int) -> tuple[int, str]:
    """Returns the header's line number and separator, from a table's first lines. A title may stand above it."""
    separators = "\t" + _SEPARATORS if suffix_of(path) == ".tsv" else _SEPARATORS
    for number, line in enumerate(top, start=1):
        for separator in separators:
            names = [name for name in _cells(line, separator) if name]
            if len(names) >= fewest_columns and key_in(names, *columns):
                return number, separator
    first = next((line.strip() for line in top if line.strip()), "")
    raise NoHeader(f"{path} has no column {columns[0]!r}. Its first line is {first[:200]!r}.")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _csv_rows(lines: Iterator[str], separator: str) -> _Rows:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    lines_before = 0
    for row in rows:
        yield rows.line_num - lines_before, row
        lines_before = rows.line_num


def _tsv_rows(lines: Iterator[str], width: int) -> _Rows:
    """Yields rows of `width` cells, whether or not the file's writer quotes them.

    In plain TSV a quotation mark is text. But pandas and spreadsheets quote a cell that holds a quotation mark, a tab
    or a line end. So a row with a quoted cell is first tried as CSV, and if that fails, its lines are put back.
    """
    put_back: list[str] = []  # the next line is last

    def next_line() -> str:
        return put_back.pop() if put_back else next(lines, "")

    def recorded_lines(taken: list[str]) -> Iterator[str]:
        while line := next_line():
            taken.append(line)
            yield line

    while line := next_line():
        if line.startswith('"') or '\t"' in line:
            taken = [line]
            try:
                row = next(csv.reader(itertools.chain([line], recorded_lines(taken)), delimiter="\t", strict=True))
            except csv.Error:
                row = []
            if len(row) == width and _needs_its_quotes(taken, width):
                yield len(taken), row
                continue
            put_back += reversed(taken[1:])
        yield 1, line.removesuffix("\n").split("\t")


def _needs_its_quotes(lines: list[str], width: int) -> bool:
    """Says whether these lines make sense only as one quoted row, and not as a row of plain text each."""
    if any('""' in line or line.count("\t") != width - 1 for line in lines):
        return True
    if width == 1 and len(lines) > 1:
        raise csv.Error(
            f"it and the next {len(lines) - 1} may be one cell, or a row each: save it as CSV or JSON Lines"
        )
    return False
