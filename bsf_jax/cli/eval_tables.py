"""Lays out the result of `bsf eval`: a column for each dictionary, or for a sweep a row for each run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bsf_jax.cli.arguments import cell, table
from bsf_jax.cli.legends import legend

Row = dict[str, Any]  # one dictionary's results


class _Line(NamedTuple):
    """One number of each dictionary."""

    label: str
    path: Sequence[str | int]  # the keys that lead to it in a dictionary's results
    style: str
    meaning: str = ""
    is_headline: bool = False  # a sweep's table has only these

    def cell(self, row: Row) -> str:
        value: Any = row
        for key in self.path:
            if value is None or (isinstance(value, dict) and key not in value):
                return ""  # this dictionary has no such result
            value = value[key]
        return cell(value, self.style)


_SITE_LINES = (
    _Line("Site", ["site"], "", "What the run reads. Each site is measured on its own data.", is_headline=True),
    _Line("Tokens", ["tokens"], ",", "How many tokens FVU is measured on.", is_headline=True),
    _Line("Masked", ["masked"], ".2%", "The share of those that were masked for outlying norms.", is_headline=True),
    _Line("Own loss", ["clean_loss"], ".4f", "The model's loss on that site's unmasked tokens.", is_headline=True),
)


def format_evaluation(result: dict[str, Any]) -> str:
    """Returns the table, its legend, and a note on the tokens."""
    rows = result["dictionaries"]
    has_several_sites = result.get("sites", 1) > 1
    sections = {"": _reconstruction_lines(result["distortion"])}
    if has_several_sites:
        sections[""] = [*_SITE_LINES, *sections[""]]
    for key, title, make_lines in (
        ("agreement", "Agreement", _agreement_lines),
        ("members", "Members told apart", _member_lines),
        ("splitting", "Splitting of families", _splitting_lines),
        ("probing", "Sparse probing", _probing_lines),
        ("interpretability", "Interpretability", _interpretability_lines),
    ):
        if measured := [row[key] for row in rows if key in row]:
            sections[title] = make_lines(measured)
    sections = {title: [line for line in lines if any(map(line.cell, rows))] for title, lines in sections.items()}
    layout = _row_for_each_run if "best" in rows[0] else _column_for_each_dictionary
    return f"{layout(rows, sections)}\n\n{_about_the_tokens(result, has_several_sites)}"


def _column_for_each_dictionary(rows: Sequence[Row], sections: dict[str, list[_Line]]) -> str:
    header = ["", *("(refitted)" if row["refitted"] else row["name"] for row in rows)]
    cells = [["Kind, blocks x size", *(f"{row['kind']} {row['blocks']} x {row['block_size']}" for row in rows)]]
    blank = [""] * len(rows)
    for title, lines in sections.items():
        if title:
            cells += [["", *blank], [title.upper(), *blank]]
        cells += [[line.label, *map(line.cell, rows)] for line in lines]
    meanings = {line.label: line.meaning for lines in sections.values() for line in lines if line.meaning}
    return f"{table(header, cells)}\n{legend(meanings)}"


def _row_for_each_run(rows: Sequence[Row], sections: dict[str, list[_Line]]) -> str:
    lines = [line for lines in sections.values() for line in lines if line.is_headline]
    fields = list(dict.fromkeys(field for row in rows for field in row["settings"]))
    cells = []
    for row in rows:
        name = f"{row['run']} (refitted)" if row["refitted"] else row["run"]
        settings = [_setting(row["settings"].get(field)) for field in fields]
        cells.append(["*" if row["best"] else "", *settings, *(line.cell(row) for line in lines), name])
    meanings = {"Best": "The lowest FVU among the runs with as many active latents, at the same site."}
    meanings |= {line.label: line.meaning for line in lines if line.meaning}
    header = ["Best", *fields, *(line.label for line in lines), "Run"]
    note = "A setting that was left automatic shows the value that the run used. --json gives more measures."
    return f"{table(header, cells)}\n{legend(meanings)}\n\n{note}"


def _setting(value: Any) -> str:
    return cell(value, ".4g" if isinstance(value, float) else "")


def _reconstruction_lines(distortion: float) -> list[_Line]:
    fvu = "Fraction of variance unexplained: 0 is a perfect reconstruction, and 1 is no better than the mean."
    rise = "In nats a token, when the reconstruction is spliced into the language model."
    recovered = "100% if splicing in the reconstruction costs nothing, and 0% if it costs as much as zeros do."
    bits = f"Bits to store a token at an FVU of {distortion}. Fewer is better."
    return [
        _Line("FVU", ["fvu"], ".4f", fvu, is_headline=True),
        _Line("Active blocks", ["active_blocks"], ".1f", "Blocks that fire on a token, on average."),
        _Line("Active latents", ["active_latents"], ".1f", "The total dimensions of a token's active blocks.", True),
        _Line("Dead blocks", ["dead"], ".1%", "Blocks that fire on none of these tokens.", is_headline=True),
        _Line("Dense blocks", ["dense"], ".1%", "Blocks that fire on more than 10% of these tokens."),
        _Line("Rise in cross-entropy", ["loss_rise"], ".4f", rise),
        _Line("Loss recovered", ["recovered"], ".1%", recovered, is_headline=True),
        _Line("KL divergence", ["kl"], ".4f", "From the model's own predictions to its spliced ones, in nats a token."),
        _Line("Description length", ["description_bits"], ".1f", bits),
        _Line("Effective dimensions", ["effective_dimensions"], ".2f", "How many dimensions a block really uses."),
        _Line("Near-duplicate blocks", ["duplicates"], ".1%", "Blocks that overlap another block by more than 0.9."),
    ]


def _agreement_lines(measured: Sequence[Row]) -> list[_Line]:
    overlap = "A block's mean squared cosine with its best match in the next dictionary. It is 1 for the same subspace."
    firing = "Of the tokens on which a block or its match fires, the share on which both do."
    return [
        _Line("Compared with", ["agreement", "with"], ""),
        _Line("Overlap", ["agreement", "overlap"], ".3f", overlap, is_headline=True),
        _Line(
            "Overlap, second best", ["agreement", "second_overlap"], ".3f", "The control: the next best match.", True
        ),
        _Line("Shared firing", ["agreement", "shared_firing"], ".3f", firing),
        _Line("Shared firing, second best", ["agreement", "second_shared_firing"], ".3f"),
    ]


def _member_lines(measured: Sequence[Row]) -> list[_Line]:
    meaning = (
        "Held-out accuracy in naming the member of a word family, such as the month, from the best few units. "
        "Members count equally, and so do families. A unit is a block or a latent."
    )
    lines: list[_Line] = []
    for key, label, limit in _budgets(measured[0]):
        text = "" if lines else meaning
        lines.append(_Line(f"Members, {label}", ["members", key, limit], ".2f", text, is_headline=key == "by_units"))
    lines.append(_Line("Members, shuffled", ["members", "shuffled"], ".2f", "The control: the members are shuffled."))
    for family in measured[0]["families"]:
        lines.append(_Line(f"{family}, 1 unit", ["members", "families", family, "by_units", "1"], ".2f"))
    return lines


def _probing_lines(measured: Sequence[Row]) -> list[_Line]:
    meaning = "Held-out {metric} of a probe that reads only so many units or dimensions, on {examples}."
    lines = []
    for file, scores in measured[0].items():
        for number, (key, label, limit) in enumerate(_budgets(scores)):
            text = "" if number else meaning.format_map(scores)
            lines.append(_Line(f"{file}, {label}", ["probing", file, key, limit], ".3f", text, is_headline=not number))
        lines.append(_Line(f"{file}, shuffled", ["probing", file, "shuffled"], ".3f"))
    return lines


def _budgets(scores: Row) -> list[tuple[str, str, str]]:
    """Lists the limits on units, and those on dimensions if they differ: the key, a label and the limit of each."""
    budgets = [("by_units", f"{n} unit" if n == "1" else f"{n} units", n) for n in scores["by_units"]]
    if scores["by_dimensions"].keys() != scores["by_units"].keys():
        budgets += [("by_dimensions", f"{n} dimensions", n) for n in scores["by_dimensions"]]
    return budgets


def _splitting_lines(measured: Sequence[Row]) -> list[_Line]:
    units = "How many units it takes to mark a family's tokens. 1 with a high F1 means that it is not split."
    silent = "The share of a family's held-out tokens on which the unit that marks it best does not fire."
    absorbed = "The share on which that unit is silent while another of the family's units fires."
    control = "The control: a made-up family of unrelated tokens, as frequent as the real ones."
    return [
        _Line("Units for a family", ["splitting", "units_per_family"], ".1f", units, is_headline=True),
        _Line("Main unit's F1", ["splitting", "main_f1"], ".2f", "How well that unit's firing marks the family alone."),
        _Line("Main unit silent", ["splitting", "silent"], ".1%", silent),
        _Line("Absorbed", ["splitting", "absorbed"], ".1%", absorbed),
        _Line("Units, unrelated tokens", ["splitting", "control", "units_per_family"], ".1f", control),
        _Line("Silent, unrelated tokens", ["splitting", "control", "silent"], ".1%"),
    ]


def _interpretability_lines(measured: Sequence[Row]) -> list[_Line]:
    detection = (
        "Balanced accuracy with which an embedding model, given examples of a unit, tells the tokens on which it fires "
        "in other documents from the rest. Guessing gets 0.5."
    )
    enrichment = (
        "How many times more often than by chance a unit's ten nearest units share its domain. Domains are "
        "model-labelled, from the words on which a unit fires."
    )
    score = ["interpretability", "score"]
    return [
        _Line("Detection", [*score, "accuracy"], ".3f", detection, is_headline=True),
        _Line("Detection, 95% from", [*score, "interval", 0], ".3f"),
        _Line("Detection, 95% to", [*score, "interval", 1], ".3f"),
        _Line("Detection, weakest tenth", [*score, "by_decile", 0], ".3f"),
        _Line("Detection, strongest tenth", [*score, "by_decile", 9], ".3f"),
        _Line(
            "Detection, shuffled",
            ["interpretability", "shuffled", "accuracy"],
            ".3f",
            "The control: it is given another unit's examples.",
        ),
        _Line("Domain enrichment", ["domains", "enrichment"], ".2f", enrichment, is_headline=True),
        _Line(
            "Enrichment, shuffled", ["domains", "shuffled", 1], ".2f", "The control: shuffled domains stay below it."
        ),
    ]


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
