"""Reads the members of a word family, from a file that a person typed or a spreadsheet saved."""

import csv
import json
import re
import unicodedata
from pathlib import Path

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers import opening
from bsf_jax.readers.label_words import SUMMARY

Rows = list[list[str]]

_MEMBER_HEADING = re.compile(r"(\w+_)?(member|name|word|label|token|month|weekday|season|colou?r)s?:?")
_SPELLING_HEADING = re.compile(r"(.+[ _])?((spelling|synonym|abbreviation|variant)s?|alias(es)?|abbr)[ _]?\d*")
# Words that often head a column, and that may also be a first member, as in "day, night".
_PERHAPS_A_HEADING = re.compile(
    r"(.+ name|value|item|term|text|letter|phrase|number|digit|size|day|week|year|decade|element|category|class|level"
    r"|sentence|planet|family|entry|concept|id|index)s?"
)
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
    with opening.open_text(path) as file:
        text = unicodedata.normalize("NFC", file.read())
    if opening.suffix_of(path) == ".json":
        return _from_json(text, path)
    lines = [line for line in text.splitlines() if not _IGNORED_LINE.match(line)]
    rows = _split_into_cells(lines, path)
    filled = [row for row in rows if any(row)]
    if len(filled) == 1:
        return [[word] for word in dict.fromkeys(_filled(filled[0]))]
    for first, *others in map(_filled, filled):
        if SUMMARY.fullmatch(first) and any(map(_NUMBER.fullmatch, others)):
            raise BsfError(
                f"{path}: the row {listed([first, *others])} seems to sum up the others. "
                "Delete it. If it is a member, list the members in a .json file."
            )
    header = _find_header(rows)
    if header is not None:
        count = sum(map(any, rows[: header + 1]))
        left_out.report(count, "line", f"the heading of {path}", listed(_filled(filled[0])))
        filled = _spelling_columns(rows[header], filled[count:], path)
    elif filled:
        _refuse_odd_first_line(rows, path)
    return [list(dict.fromkeys(_filled(row))) for row in filled if any(row)]


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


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


def _find_header(rows: Rows) -> int | None:
    """Returns the place of the row with a usual heading, if there is one and only a title is above it.

    A title has one cell in each row, and is narrower than the header or has an empty row below it.
    """
    header = None
    for place, row in enumerate(rows):
        above = [any(each) for each in rows[:place]]
        is_wide = len(_filled(row)) > 1
        if _member_columns(row) and (is_wide or not any(above) or not above[-1]):
            if is_wide or "member" in map(str.lower, row):
                return place
            is_double_spaced = any(above) and not any(map(any, rows[place + 1 : place + 2]))
            header = None if is_double_spaced else place
        if is_wide or sum(above) >= _MOST_TITLE_LINES:
            break
    # Beside "day" or "year", a lone "month" may be a member.
    return None if any(_has_heading_word(row[:1]) for row in rows) else header


def _member_columns(header: list[str]) -> list[int]:
    names = [name.lower() for name in header]
    if "member" in names:
        return [names.index("member")]
    return [column for column, name in enumerate(names) if _MEMBER_HEADING.fullmatch(name)]


def _spelling_columns(header: list[str], rows: Rows, path: Path) -> Rows:
    """Keeps the column of members, those that are headed as spellings, and those after it with no heading."""
    first, *others = _member_columns(header)
    if others:
        raise BsfError(f"{path} has the columns {listed(header)}. Rename the one that has the members to 'member'.")
    width = max(map(len, [header, *rows]))
    header = header + [""] * (width - len(header))
    is_spelling = [_SPELLING_HEADING.fullmatch(name.lower()) for name in header]
    kept = [first, *(i for i, name in enumerate(header) if is_spelling[i] or (i > first and not name))]
    dropped = [name for column, name in enumerate(header) if name and column not in kept]
    left_out.report(len(dropped), "column", f"{path} does not head {listed(dropped)} as 'spelling'")
    return [[row[column] for column in kept if column < len(row)] for row in rows]


def _refuse_odd_first_line(rows: Rows, path: Path) -> None:
    """Refuses a first line that may be a heading: it has a word that often is one, or stands out from the others."""
    first, *others = (_filled(row) for row in rows if any(row))
    is_set_apart = re.fullmatch(r" *x +x+ *", "".join("x" if any(row) else " " for row in rows))
    is_odd = bool(_member_columns(first) or is_set_apart)
    for column, word in enumerate(first):
        styles = {_style(row[column]) for row in others if column < len(row)}
        is_odd |= len(styles) == 1 and _style(word) not in styles and (column == 0 or styles == {"number"})
    if is_odd or (_has_heading_word(first) and not any(map(_has_heading_word, others))):
        raise BsfError(
            f"{path}: its first line, {listed(first)}, may be a heading. If it is one, make it 'member', or put '# ' "
            "before it. If it is a member, put the heading 'member' above it."
        )


def _has_heading_word(row: list[str]) -> bool:
    return any(each.fullmatch(word.lower()) for word in row for each in (_PERHAPS_A_HEADING, _SPELLING_HEADING))


def _style(word: str) -> str:
    """Returns how a word looks. The members of a family tend to look alike."""
    if _NUMBER.fullmatch(word):
        return "number"
    if word.endswith(":") or len(word.split()) > 2:
        return "phrase"
    return "capitalised" if word[0].isupper() else "plain"
