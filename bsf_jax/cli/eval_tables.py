"""Lays out the result of `bsf eval`: a column for each dictionary, or for a sweep a row for each run."""

from collections.abc import Sequence
from typing import Any

from bsf_jax.report.columns import Column, Columns, cells, explained_table, filled, legend, meanings, table

Row = dict[str, Any]  # one dictionary's results

_SITE = {
    "site": Column("Site", "{}", "What the run reads. Each site is measured on its own data."),
    "tokens": Column("Tokens", "{:,}", "How many tokens FVU is measured on."),
    "masked": Column("Masked", "{:.2%}", "The share of those that were masked for outlying norms."),
    "clean_loss": Column("Own loss", "{:.4f}", "The model's loss on that site's unmasked tokens."),
}
_RECONSTRUCTION = {
    "fvu": Column("FVU", "{:.4f}", "Fraction of variance unexplained: 0 is perfect, and 1 is no better than the mean."),
    "active_blocks": Column("Active blocks", "{:.1f}", "Blocks that fire on a token, on average."),
    "active_latents": Column("Active latents", "{:.1f}", "The total dimensions of a token's active blocks."),
    "dead": Column("Dead blocks", "{:.1%}", "Blocks that fire on none of these tokens."),
    "dense": Column("Dense blocks", "{:.1%}", "Blocks that fire on more than 10% of these tokens."),
    "loss_rise": Column("Rise in cross-entropy", "{:.4f}", "In nats a token, with the reconstruction spliced in."),
    "recovered": Column("Loss recovered", "{:.1%}", "100% if that costs nothing, and 0% if as much as zeros do."),
    "kl": Column("KL divergence", "{:.4f}", "From the model's own predictions to its spliced ones, in nats a token."),
    "description_bits": Column("Description length", "{:.1f}", "Bits to store a token at an FVU of {distortion}."),
    "effective_dimensions": Column("Effective dimensions", "{:.2f}", "How many dimensions a block really uses."),
    "duplicates": Column("Near-duplicate blocks", "{:.1%}", "Blocks that overlap another block by more than 0.9."),
}
_AGREEMENT = {
    ("agreement", "with"): Column("Compared with"),
    ("agreement", "overlap"): Column("Overlap", "{:.3f}", "A block's mean squared cosine with its best match there."),
    ("agreement", "second_overlap"): Column("Overlap, second best", "{:.3f}", "The control: the next best match."),
    ("agreement", "shared_firing"): Column(
        "Shared firing", "{:.3f}", "Of the tokens on which a block or its match fires, the share on which both do."
    ),
    ("agreement", "second_shared_firing"): Column("Shared firing, second best", "{:.3f}"),
}
_SPLITTING = {
    ("splitting", "units_per_family"): Column(
        "Units for a family", "{:.1f}", "How many units it takes to mark its tokens. 1 with a high F1 is no splitting."
    ),
    ("splitting", "main_f1"): Column("Main unit's F1", "{:.2f}", "How well the best unit marks the family alone."),
    ("splitting", "silent"): Column("Main unit silent", "{:.1%}", "The share of the family's tokens that it misses."),
    ("splitting", "absorbed"): Column("Absorbed", "{:.1%}", "The share that it misses while another unit fires."),
    ("splitting", "control", "units_per_family"): Column(
        "Units, unrelated tokens", "{:.1f}", "The control: a made-up family of tokens as frequent as the real ones."
    ),
    ("splitting", "control", "silent"): Column("Silent, unrelated tokens", "{:.1%}"),
}
_INTERPRETABILITY = {
    ("interpretability", "score", "accuracy"): Column(
        "Detection",
        "{:.3f}",
        "Balanced accuracy with which an embedding model, given examples of a unit, tells the tokens on which it fires "
        "in other documents from the rest. Guessing gets 0.5.",
    ),
    ("interpretability", "score", "interval"): Column("Detection, 95% interval", "{0[0]:.3f} to {0[1]:.3f}"),
    ("interpretability", "score", "by_decile"): Column("Weakest and strongest tenth", "{0[0]:.3f}, {0[9]:.3f}"),
    ("interpretability", "shuffled", "accuracy"): Column(
        "Detection, shuffled", "{:.3f}", "The control: it is given another unit's examples."
    ),
    ("domains", "enrichment"): Column(
        "Domain enrichment",
        "{:.2f}",
        "How many times more often than by chance a unit's ten nearest units share its domain. Domains are "
        "model-labelled, from the words on which a unit fires.",
    ),
    ("domains", "shuffled"): Column("Enrichment, shuffled", "{0[1]:.2f}", "The control: shuffled ones stay below it."),
}
_MEMBERS_MEANING = (
    "Held-out accuracy in naming the member of a word family, such as the month, from the best few units. "
    "Members count equally, and so do families. A unit is a block or a latent."
)
# A sweep's table has only these, and the scores by units of members and of probes.
_HEADLINES = {"FVU", "Active latents", "Dead blocks", "Loss recovered", "Overlap", "Overlap, second best"}
_HEADLINES |= {"Units for a family", "Detection", "Domain enrichment", *meanings(_SITE)}


def format_evaluation(result: dict[str, Any]) -> str:
    """Returns the table, its legend, and a note on the tokens."""
    rows = result["dictionaries"]
    has_several_sites = result.get("sites", 1) > 1
    measured = next(row for row in rows if not row["refitted"])  # a refitted row has no further measures
    main = {key: each._replace(meaning=each.meaning.format_map(result)) for key, each in _RECONSTRUCTION.items()}
    sections: dict[str, Columns] = {
        "": _SITE | main if has_several_sites else main,
        "Agreement": _AGREEMENT,
        "Members told apart": _member_columns(measured),
        "Splitting of families": _SPLITTING,
        "Sparse probing": _probing_columns(measured),
        "Interpretability": _INTERPRETABILITY,
    }
    layout = _row_for_each_run if "best" in rows[0] else _column_for_each_dictionary
    return f"{layout(rows, sections)}\n\n{_about_the_tokens(result, has_several_sites)}"


def _column_for_each_dictionary(rows: Sequence[Row], sections: dict[str, Columns]) -> str:
    header = ["", *("(refitted)" if row["refitted"] else row["name"] for row in rows)]
    lines = [["Kind, blocks x size", *(f"{row['kind']} {row['blocks']} x {row['block_size']}" for row in rows)]]
    blank = [""] * len(rows)
    shown: dict[Any, Column] = {}
    for title, section in sections.items():
        columns = filled(rows, section)
        if title and columns:
            lines += [["", *blank], [title.upper(), *blank]]
        labels = [column.label for column in columns.values()]
        lines += map(list, zip(labels, *(cells(row, columns) for row in rows), strict=True))
        shown |= columns
    return f"{table(header, lines)}\n{legend(meanings(shown))}"


def _row_for_each_run(rows: Sequence[Row], sections: dict[str, Columns]) -> str:
    columns: dict[Any, Column] = {
        "best": Column("Best", "*", "The lowest FVU among the runs with as many active latents, at the same site.")
    }
    shown_rows = []
    for row in rows:
        settings = {
            key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row["settings"].items()
        }
        columns |= {("settings", key): Column(key) for key in settings}
        name = f"{row['run']} (refitted)" if row["refitted"] else row["run"]
        shown_rows.append(row | {"best": row["best"] or None, "settings": settings, "run": name})
    for section in sections.values():
        for key, column in section.items():
            if column.label in _HEADLINES or ("by_units" in key and "families" not in key):
                columns[key] = column
    note = "A setting that was left automatic shows the value that the run used. --json gives more measures."
    return f"{explained_table(shown_rows, columns | {'run': Column('Run')})}\n\n{note}"


def _member_columns(row: Row) -> Columns:
    if "members" not in row:
        return {}
    columns = _budget_columns(row["members"], ("members",), "Members", "{:.2f}", _MEMBERS_MEANING)
    for family in row["members"]["families"]:
        columns["members", "families", family, "by_units", "1"] = Column(f"{family}, 1 unit", "{:.2f}")
    return columns


def _probing_columns(row: Row) -> Columns:
    meaning = "Held-out {metric} of a probe that reads only so many units or dimensions, on {examples}."
    columns: dict[Any, Column] = {}
    for file, scores in row.get("probing", {}).items():
        columns |= _budget_columns(scores, ("probing", file), file, "{:.3f}", meaning.format_map(scores))
    return columns


def _budget_columns(scores: Row, keys: tuple[str, ...], name: str, style: str, meaning: str) -> dict[Any, Column]:
    """Returns a column for each limit on units, for each on dimensions if those differ, and for the control."""
    columns = {(*keys, "by_units", n): Column(f"{name}, {n} units", style) for n in scores["by_units"]}
    columns[*keys, "by_units", "1"] = Column(f"{name}, 1 unit", style, meaning)
    if scores["by_dimensions"].keys() != scores["by_units"].keys():
        columns |= {
            (*keys, "by_dimensions", n): Column(f"{name}, {n} dimensions", style) for n in scores["by_dimensions"]
        }
    return columns | {(*keys, "shuffled"): Column(f"{name}, shuffled", style, "The control: the labels are shuffled.")}


def _about_the_tokens(result: dict[str, Any], has_several_sites: bool) -> str:
    """Returns the note below the table. With several sites, each row has its own figures, and the note has none."""
    which = "tokens that training held out" if result["held_out"] else "tokens"
    if has_several_sites:
        lines = [f"FVU is measured on {which}."]
    else:
        masked = f"{result['masked']:.2%} were masked for their outlying norms."
        lines = [f"FVU is measured on {result['tokens']:,} {which}. {masked}"]
    if unknown := result["training_data_unknown"]:
        lines.append(f"They may include training data of {', '.join(unknown)}.")
    if not has_several_sites and "spliced_tokens" in result and "clean_loss" in result["dictionaries"][0]:
        clean_loss = result["dictionaries"][0]["clean_loss"]
        lines.append(f"Splicing used {result['spliced_tokens']:,} tokens. The model's own loss is {clean_loss:.4f}.")
    return "\n".join(lines)
