"""The members of a family, from a file that a person typed or a spreadsheet saved."""

import csv
import itertools
import json
import re
import unicodedata
from pathlib import Path

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats import records

Rows = list[list[str]]

# Words that head a column of members. Many could be members too, as in "day, week, month".
_HEADINGS = re.compile(
    r"(member|word|name|label|spelling|value|item|token|term|text|family|phrase|letter|number|digit|colou?r|size"
    r"|day|weekday|week|month|season|year|decade|planet|element|category|class|level|entry|concept|heading|header)s?"
)
_NOT_SPELLINGS = re.compile(r"#|n|no\.?|id|index|order|rank|position|notes?|comments?|description")
_MORE_SPELLINGS = re.compile(r"^$|spell|alias|synonym|abbr|short|variant|\balt|other|plural|form|name|word")
_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*")
_WITH_THOUSANDS = re.compile(r'"[^"]*"|(?<![^,\s])([^\w\s",]{0,2}\d{1,3}(?:,\d{3})+(?:\.\d+)?%?)(?=\s*(?:,\D|,?$))')
_BULLET = re.compile(r"(?:[-*\N{BULLET}]|\d+[.)])\s+")


def read_members(path: Path) -> Rows:
    """Returns each member's spellings, in order. A member takes a line, or else one line lists them all."""
    with records.open_text(path) as file:
        text = unicodedata.normalize("NFC", file.read())
    if records.suffix_of(path) == ".json":
        return _from_json(text, path)
    lines = [line for line in text.splitlines() if not re.match(r'"?(#\s|sep=.$|```)', line)]
    rows = _cells(lines, path)
    if sum(map(any, rows)) > 2:
        rows = _without_header(rows, path)
    members = [list(dict.fromkeys(filter(None, row))) for row in rows if any(row)]
    return [[word] for word in members[0]] if len(members) == 1 else members


def _from_json(text: str, path: Path) -> Rows:
    try:
        members = json.loads(text)
    except ValueError as error:
        raise BsfError(f"{path} is not JSON ({error}).") from None
    rows = [each if isinstance(each, list) else [each] for each in members] if isinstance(members, list) else [[]]
    if not all(row and all(isinstance(word, str | int | float) and word != "" for word in row) for row in rows):
        raise BsfError(f"{path} must hold a list. Each member in it is a word, or a list of its spellings.")
    return [list(map(str, row)) for row in rows]


def _cells(lines: list[str], path: Path) -> Rows:
    """Splits at the separator that most lines have. A comma that groups a number's thousands is none."""
    filled = [line.strip() for line in lines if line.strip()]
    if all(map(_BULLET.match, filled)):
        lines = [_BULLET.sub("", line.strip(), count=1) for line in lines]
    bare = [re.sub(r'"[^"]*"|\d,\d', "_", line) for line in lines if line.strip()]
    uses = {separator: sum(separator in line for line in bare) for separator in "\t;,"}
    separator = max(uses, key=uses.__getitem__) if any(uses.values()) else ","
    if separator == "," and (len(filled) > 1 or any(", " in line for line in filled)):
        doubtful = [line for line in filled if re.fullmatch(r"-?\d+,\d\d?", line)]
        if doubtful:
            raise BsfError(
                f"{path}: {doubtful[0]} could be one number or two spellings. "
                "Put quotes around one number, or a space after the comma between two."
            )
        lines = [_WITH_THOUSANDS.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], line) for line in lines]
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _without_header(rows: Rows, path: Path) -> Rows:
    """Drops a header, any title above it, and the columns that hold no spellings."""
    filled = [number for number, row in enumerate(rows) if any(row)]
    rows = [rows[number] for number in filled]
    widths = [sum(map(bool, row)) for row in rows]
    places = [0]
    if rows[0] != ["member"]:
        # A title is set apart by an empty line, or is narrower than the header under it.
        titled = (at for at in range(1, len(rows[:4])) if filled[at] > filled[at - 1] + 1 or widths[at] > widths[0])
        places += itertools.islice(titled, 1)
    for place in reversed(places):
        if rows[place + 1 :] and _is_header(rows[place], rows[place + 1 :], path):
            left_out.report(place + 1, "line", f"the heading of {path}", repr(", ".join(filter(None, rows[0]))))
            return _spelling_columns(rows[place], rows[place + 1 :], path)
    first, *others = (_style(next(filter(None, row))) for row in rows)
    if len(set(others)) == 1 and first != others[0] and (first == "phrase" or others[0] != "number"):
        raise BsfError(
            f"{path}: its first line, {next(filter(None, rows[0]))!r}, is unlike the others. "
            "If it is a heading, put '# ' before it. If it is a member, put the heading 'member' above it."
        )
    return rows


def _is_header(row: list[str], below: Rows, path: Path) -> bool:
    """A header has a usual heading or the file's name above words unlike it, or else a word above numbers."""
    names = [re.sub(r"[\s_-]+", " ", cell.lower().rstrip(":")) for cell in row]
    if not row[0] and all(each[0].isdigit() for each in below):
        return True  # pandas leaves its index unnamed
    for column, name in enumerate(names):
        cells = [each[column].lower() for each in below if column < len(each) and each[column]]
        if not name or not cells:
            continue
        is_over_numbers = len(cells) == len(below) and all(map(_NUMBER.fullmatch, cells))
        if is_over_numbers and not _NUMBER.fullmatch(name):
            return True
        is_known = _HEADINGS.fullmatch(name.split()[-1]) if name.split() else None
        is_files_name = path.name.lower().partition(".")[0].replace("_", " ") in (name, f"{name}s")
        if name == "member" or ((is_known or is_files_name) and not any(map(_is_heading_like, cells))):
            return True
    return False


def _is_heading_like(cell: str) -> bool:
    return any(map(_HEADINGS.fullmatch, cell.split()))


def _spelling_columns(header: list[str], rows: Rows, path: Path) -> Rows:
    """Keeps the first column of words, or else of numbers, and those whose headings say that they hold spellings."""
    width = max(map(len, rows))
    names = [name.lower() for name in header] + [""] * (width - len(header))
    cells = [[row[column] for row in rows if column < len(row) and row[column]] for column in range(width)]
    filled = [column for column in range(width) if cells[column]]
    named = [column for column in filled if not _NOT_SPELLINGS.fullmatch(names[column]) and (column or names[0])]
    of_words = [column for column in named if not all(map(_NUMBER.fullmatch, cells[column]))]
    first, *others = of_words or named or filled
    kept = [first, *(column for column in others if _MORE_SPELLINGS.search(names[column]))]
    if dropped := [names[column] for column in filled if column not in kept]:
        cause = f"not headed as a spelling in {path}"
        left_out.report(len(dropped), "column", cause, repr(dropped[0]))
    return [[row[column] for column in kept if column < len(row)] for row in rows]


def _style(word: str) -> str:
    """Returns how a word looks. The members of a family tend to look alike."""
    if _NUMBER.fullmatch(word):
        return "number"
    if word.endswith(":") or len(word.split()) > 2:
        return "phrase"
    return "capitalised" if word[0].isupper() else "plain"
