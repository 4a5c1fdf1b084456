"""Tables that explain their own columns, and the columns that both the terminal and the report show."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_LEGEND_WIDTH = 110


class Column(NamedTuple):
    """How a table shows one value of a result."""

    label: str
    style: str = "{}"  # for `str.format`
    meaning: str = ""


Columns = Mapping[Any, Column]  # by the value's key in a result, or by the tuple of keys that leads to it

MANIFOLDS = {
    "tokens": Column("Tokens", "{:,}", "How often the members occur."),
    "firing": Column("Fires on", "{:.1%}", "The share of those tokens on which the block is active."),
    "order": Column("Order", "{:.2f}", "How like an even ring or line the members lie in the block. The best is 1."),
    "chance_order": Column(
        "Shuffled", "{:.2f}", "The order that the same search finds for shuffled members. Compare by order minus this."
    ),
    "p_value": Column("p", "{:.4f}", "The share of the shuffled searches that find as good an order."),
    "plane_share": Column(
        "Plane", "{:.0%}", "The share of the family's main plane, in the model's activations, that lies in the block."
    ),
    "plane_ratio": Column("Times random", "{:.0f}", "That share, over what a random block of the same size holds."),
}
CLUSTERING = {
    "labelled": Column("Labelled", "{:,}", "How many blocks have a domain."),
    "agreement": Column("Same domain", "{:.1%}", "How often one of a block's ten nearest labelled blocks has it too."),
    "chance": Column("Chance", "{:.1%}", "How often any two labelled blocks have the same domain."),
    "enrichment": Column("Enrichment", "{:.2f}", "Same domain divided by chance. At 1, domains do not cluster."),
    "shuffled": Column(
        "Shuffled", "{0[0]:.2f} to {0[1]:.2f}", "The control: the range of 95% of the enrichments for shuffled domains."
    ),
}


def cells(row: Mapping[str, Any], columns: Columns) -> list[str]:
    """Returns a row's text in each column. A value that the row lacks gives an empty cell."""
    texts = []
    for keys, column in columns.items():
        value: Any = row
        for key in keys if isinstance(keys, tuple) else [keys]:
            value = None if value is None else value.get(key)
        texts.append("" if value is None else column.style.format(value))
    return texts


def meanings(columns: Columns) -> dict[str, str]:
    """Returns what the columns mean, by their labels."""
    return {column.label: column.meaning for column in columns.values() if column.meaning}


def filled(rows: Sequence[Mapping[str, Any]], columns: Columns) -> Columns:
    """Returns the columns in which some row has text."""
    return {key: column for key, column in columns.items() if any(cells(row, {key: column})[0] for row in rows)}


def explained_table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> str:
    """Returns the rows as plain text, with a legend. A column that no row fills is left out."""
    columns = filled(rows, columns)
    header = [column.label for column in columns.values()]
    return f"{table(header, [cells(row, columns) for row in rows])}\n{legend(meanings(columns))}".rstrip()


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows under the header, as plain text in aligned columns."""
    one_line_rows = [[" ".join(text.split()) for text in row] for row in rows]
    lines = [header, *one_line_rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def legend(meanings: Mapping[str, str]) -> str:
    """Returns lines that say what each of a table's labels means. It starts with an empty line."""
    indent = " " * (max(map(len, meanings), default=0) + 4)
    lines = [
        textwrap.fill(meaning, _LEGEND_WIDTH, initial_indent=f"  {label}".ljust(len(indent)), subsequent_indent=indent)
        for label, meaning in meanings.items()
    ]
    return "\n".join(["", *lines])
