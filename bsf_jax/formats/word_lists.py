"""Reads the members of a word family, from a file that a person typed or a spreadsheet saved."""

import csv
import json
import re
import unicodedata
from pathlib import Path

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats import records

Rows = list[list[str]]

# Words that head a column of members. Many could be members too, as in "day, week, month".
_MEMBER_HEADING = re.compile(
    r"(member|word|name|label|spelling|value|item|token|term|text|family|phrase|letter|number|digit|colou?r|size"
    r"|day|weekday|week|month|season|year|decade|planet|element|category|class|level|entry|concept|heading|header)s?"
)
# Headings of columns that never hold members, and of columns that hold their other spellings.
_BOOKKEEPING_HEADING = re.compile(r"#|n|no\.?|id|index|order|rank|position|notes?|comments?|description")
_SPELLING_HEADING = re.compile(r"^$|spell|alias|synonym|abbr|short|variant|\balt|other|plural|form|name|word")
# A comment, Excel's "sep=;", or a Markdown fence.
_IGNORED_LINE = re.compile(r'"?(#\s|sep=.$|```)')
_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*")
# A quoted cell, or (as group 1) a cell such as $3,500.50, whose commas group thousands.
_QUOTED_OR_THOUSANDS = re.compile(
    r'"[^"]*"|(?<![^,\s])([^\w\s",]{0,2}\d{1,3}(?:,\d{3})+(?:\.\d+)?%?)(?=\s*(?:,\D|,?$))'
)
_BULLET = re.compile(r"(?:[-*\N{BULLET}]|\d+[.)])\s+")
_MOST_TITLE_LINES = 3


def read_members(path: Path) -> Rows:
    """Returns each member's spellings, in order. Each member has a line, or else one line lists them all."""
    with records.open_text(path) as file:
        text = unicodedata.normalize("NFC", file.read())
    if records.suffix_of(path) == ".json":
        return _from_json(text, path)
    lines = [line for line in text.splitlines() if not _IGNORED_LINE.match(line)]
    rows = _split_into_cells(lines, path)
    if sum(any(row) for row in rows) > 2:
        rows = _without_header(rows, path)
    members = [list(dict.fromkeys(_filled(row))) for row in rows if any(row)]
    if len(members) == 1:
        return [[word] for word in members[0]]
    return members


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _column(rows: Rows, column: int) -> list[str]:
    """Returns a column's cells that are not empty."""
    return [row[column] for row in rows if column < len(row) and row[column]]


def _are_numbers(cells: list[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells)


def _from_json(text: str, path: Path) -> Rows:
    try:
        members = json.loads(text)
    except ValueError as error:
        raise BsfError(f"{path} is not JSON ({error}).") from None
    wrong_form = BsfError(f"{path} must hold a list. Each member in it is a word, or a list of its spellings.")
    if not isinstance(members, list):
        raise wrong_form
    rows = [member if isinstance(member, list) else [member] for member in members]
    for row in rows:
        if not row or not all(isinstance(word, str | int | float) and word != "" for word in row):
            raise wrong_form
    return [[str(word) for word in row] for row in rows]


def _split_into_cells(lines: list[str], path: Path) -> Rows:
    """Splits each line at the file's separator, after taking off any bullets or numbering."""
    filled = [line.strip() for line in lines if line.strip()]
    if all(_BULLET.match(line) for line in filled):
        lines = [_BULLET.sub("", line.strip(), count=1) for line in lines]
    separator = _separator(lines)
    # In a lone line with no spaces, such as 100,200,300, every comma separates two members.
    may_group_thousands = separator == "," and (len(filled) > 1 or any(", " in line for line in filled))
    if may_group_thousands:
        if ambiguous := [line for line in filled if re.fullmatch(r"-?\d+,\d\d?", line)]:
            raise BsfError(
                f"{path}: {ambiguous[0]} could be one number or two spellings. "
                "Put quotes around one number, or a space after the comma between two."
            )
        lines = [_quote_thousands(line) for line in lines]
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: list[str]) -> str:
    """Returns the separator that most lines have, outside quotes and numbers."""
    bare_lines = [re.sub(r'"[^"]*"|\d,\d', "_", line) for line in lines if line.strip()]
    uses = {separator: sum(separator in line for line in bare_lines) for separator in "\t;,"}
    return max(uses, key=lambda separator: uses[separator]) if any(uses.values()) else ","


def _quote_thousands(line: str) -> str:
    """Puts quotes around numbers such as 1,000, so that their commas do not split them."""
    return _QUOTED_OR_THOUSANDS.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], line)


def _without_header(rows: Rows, path: Path) -> Rows:
    """Drops empty rows, a header, any title above it, and the columns that hold no spellings."""
    places = _places_for_a_header(rows)
    rows = [row for row in rows if any(row)]
    for place in places:
        below = rows[place + 1 :]
        if below and _is_header(rows[place], below, path):
            left_out.report(place + 1, "line", f"the heading of {path}", repr(", ".join(_filled(rows[0]))))
            return _spelling_columns(rows[place], below, path)
    _refuse_odd_first_line(rows, path)
    return rows


def _places_for_a_header(rows: Rows) -> list[int]:
    """Returns where a header could be, counted among the rows that are not empty: under a title, or at the top."""
    line_numbers = [number for number, row in enumerate(rows) if any(row)]
    first = rows[line_numbers[0]]
    if first != ["member"]:
        for place in range(1, min(len(line_numbers), 1 + _MOST_TITLE_LINES)):
            follows_empty_line = line_numbers[place] > line_numbers[place - 1] + 1
            is_wider_than_first = len(_filled(rows[line_numbers[place]])) > len(_filled(first))
            if follows_empty_line or is_wider_than_first:
                return [place, 0]
    return [0]


def _is_header(row: list[str], below: Rows, path: Path) -> bool:
    """Says whether a row is a header: a word above numbers, or a usual heading or the file's name above other words."""
    if not row[0] and all(each[0].isdigit() for each in below):
        return True  # pandas leaves its index unnamed
    file_name = path.name.lower().partition(".")[0].replace("_", " ")
    for column, cell in enumerate(row):
        name = re.sub(r"[\s_-]+", " ", cell.lower().rstrip(":"))
        cells = [each.lower() for each in _column(below, column)]
        if not name or not cells:
            continue
        is_above_numbers = len(cells) == len(below) and _are_numbers(cells)
        if name == "member" or (is_above_numbers and not _NUMBER.fullmatch(name)):
            return True
        could_be_heading = _has_heading_word(name.split()[-1:]) or file_name in (name, f"{name}s")
        if could_be_heading and not any(_has_heading_word(each.split()) for each in cells):
            return True
    return False


def _has_heading_word(words: list[str]) -> bool:
    return any(_MEMBER_HEADING.fullmatch(word) for word in words)


def _spelling_columns(header: list[str], rows: Rows, path: Path) -> Rows:
    """Keeps the first column of words, or else of numbers, and those whose headings say that they hold spellings."""
    width = max(len(row) for row in rows)
    names = [name.lower() for name in header] + [""] * (width - len(header))
    filled = [column for column in range(width) if _column(rows, column)]
    is_index = [column == 0 and not names[0] for column in range(width)]
    usable = [column for column in filled if not (is_index[column] or _BOOKKEEPING_HEADING.fullmatch(names[column]))]
    of_words = [column for column in usable if not _are_numbers(_column(rows, column))]
    first, *others = of_words or usable or filled
    kept = [first, *(column for column in others if _SPELLING_HEADING.search(names[column]))]
    if dropped := [names[column] for column in filled if column not in kept]:
        left_out.report(len(dropped), "column", f"not headed as a spelling in {path}", repr(dropped[0]))
    return [[row[column] for column in kept if column < len(row)] for row in rows]


def _refuse_odd_first_line(rows: Rows, path: Path) -> None:
    """Refuses a first line that looks unlike all the others, since it may be a heading that we do not know."""
    words = [_filled(row)[0] for row in rows]
    first_style = _style(words[0])
    other_styles = {_style(word) for word in words[1:]}
    if len(other_styles) != 1 or first_style in other_styles:
        return
    if first_style == "phrase" or other_styles != {"number"}:
        raise BsfError(
            f"{path}: its first line, {words[0]!r}, is unlike the others. "
            "If it is a heading, put '# ' before it. If it is a member, put the heading 'member' above it."
        )


def _style(word: str) -> str:
    """Returns how a word looks. The members of a family tend to look alike."""
    if _NUMBER.fullmatch(word):
        return "number"
    if word.endswith(":") or len(word.split()) > 2:
        return "phrase"
    return "capitalised" if word[0].isupper() else "plain"
