"""The columns of the tables that both the terminal and the report show, by their keys in a result."""

from typing import NamedTuple


class Column(NamedTuple):
    """How a table shows one number of a result."""

    label: str
    style: str  # for `str.format`
    meaning: str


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


def cells(row: dict, columns: dict[str, Column]) -> list[str]:
    """Returns a row's text in each column. A number that the row lacks gives an empty cell."""
    return ["" if row.get(key) is None else column.style.format(row[key]) for key, column in columns.items()]


def meanings(columns: dict[str, Column]) -> dict[str, str]:
    """Returns what each column means, by its label."""
    return {column.label: column.meaning for column in columns.values()}
