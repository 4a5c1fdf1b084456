"""Tables of results that explain their own columns."""

import textwrap
from collections.abc import Mapping

_WIDTH = 110


def legend(meanings: Mapping[str, str]) -> str:
    """Returns lines that say what each of a table's labels means. It starts with an empty line."""
    indent = max(len(label) for label in meanings) + 4
    lines = [
        textwrap.fill(meaning, _WIDTH, initial_indent=f"  {label}".ljust(indent), subsequent_indent=" " * indent)
        for label, meaning in meanings.items()
    ]
    return "\n".join(["", *lines])
