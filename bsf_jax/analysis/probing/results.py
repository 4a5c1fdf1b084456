"""Reads a comparison of any kind as tasks and tables. The terminal, the figure and the report all show these."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Comparison = Mapping[str, Any]  # what `compare_probes` returns, or one of its tasks


class Table(NamedTuple):
    """Rows of text, under their headings."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    legend: dict[str, str]  # what some of the headings and rows mean
    notes: list[str]


class Metric(NamedTuple):
    """How one kind of label is scored."""

    key: str
    name: str
    chance: float
    meaning: str


METRICS = {
    "two_classes": Metric("auroc", "AUROC", 0.5, "0.5 is chance, and 1 is perfect."),
    "many_classes": Metric("auroc", "Mean AUROC", 0.5, "Of each class against the others. 0.5 is chance."),
    "number": Metric(
        "r2", "R\N{SUPERSCRIPT TWO}", 0, "The share of the labels' variance that is explained. 0 is chance."
    ),
}
_PROBES = {
    "group_lasso": "{saved_blocks}{for_each}, chosen by a group lasso. {is_saved}",
    "group_lasso_one_number": "The same blocks, each reduced to the one direction that the probe reads.",
    "direction_aware": "The {blocks} in which the classes' mean codes are furthest apart.",
    "iterative_pruning": "The {blocks} left when the weakest of many are dropped, again and again.",
    "activation_strength": "The {blocks} whose norms differ most between the classes.",
    "block_norms": "Only the norms of the {blocks} that fire most on the class, without their directions.",
    "shared_blocks": "The same {shared_blocks} for all classes, each added for what it explains beyond the others.",
    "lasso_on_norms": "Only the norms of up to {blocks}{for_each}, without their directions.",
    "best_block": "The one block that does best on the training data, read linearly.",
    "best_block_nonlinear": "The same block, read by the nearest training codes. It can follow a curve.",
    "greedy_blocks": "{saved_blocks}, each added for what it explains beyond the others. {is_saved}",
    "greedy_norms": "Only the norms of up to {blocks}, without their directions.",
    "sae_latents": "Up to {units} of the SAE's latents{for_each}, chosen as the saved probe's blocks are.",
    "residual_dimensions": "Up to {units} of the activations' dimensions, chosen as the saved probe's blocks are.",
    "dense": "All dimensions of the activations, with no dictionary.",
    "token_identity": "A control: no activations, only the labels that the same {example} had in the training data.",
    "position": "A control: only the position of the {example} in its text.",
    "shuffled_labels": "A control: the saved probe's method, fitted on shuffled labels. It shows what chance gives.",
}
# For each key that a row may have: its heading, its format and its meaning.
_COLUMNS = {
    "accuracy": ("Accuracy", ".1%", "How often the likeliest class is right."),
    "spearman": ("Spearman", ".3f", "The rank correlation of predictions and labels, if the predictions vary."),
    "degrees": (
        "Tilt",
        ".1f",
        "The angle in degrees between the two classes' mean codes in the block. Noise gives about 0. "
        "It is empty if the block fires on under 10 examples of a class.",
    ),
    "q": ("Positive", ".0%", "Of the labelled test examples on which the block fires, the share that are positive."),
    "advantage": (
        "Advantage",
        ".0f",
        "How many times more signal to noise the block is predicted to have than an SAE's latent that "
        "absorbs the tilt: 1 / (Positive * tan(Tilt)). It is empty if the tilt cannot be told from zero.",
    ),
    "weight_by_axis": ("Weight", ".0%", "How the probe's weight divides among the block's principal axes."),
    "energy_by_axis": ("Energy", ".0%", "How the block's energy divides among the same axes, main axis first."),
    "r2": ("R\N{SUPERSCRIPT TWO} alone", ".3f", "With only this block, read linearly."),
    "active_share": ("Fires on", ".0%", "The share of the test examples on which the block is active."),
    "spearman_where_active": ("Spearman there", ".3f", "The rank correlation on those examples."),
    "top_tokens": ("Top tokens", "", "Where the block fires most strongly in the held-out texts."),
}


def tasks_of(comparison: Comparison) -> Mapping[str, Comparison]:
    """Returns each task's results by its name. Only two classes can have more than one task."""
    return comparison.get("tasks") or {"chances" if "by_class" in comparison else "prediction": comparison}


def saved_probes(task: Comparison) -> list[dict[str, Any]]:
    """Returns a task's main probe as JSON: one `LinearProbe`, or one for each of many classes."""
    return [holder["probe"] for holder in task.get("by_class", [task])]


def named_blocks(comparison: Comparison) -> list[int]:
    """Returns the blocks that the main probe reads, and the others that the tables name."""
    blocks = {*comparison.get("shared_blocks", []), *(row["block"] for row in comparison.get("blocks", []))}
    for task in tasks_of(comparison).values():
        blocks.update(*(probe["units"] for probe in saved_probes(task)))
    return sorted(blocks)


def task_title(comparison: Comparison, task: str) -> str:
    """Returns what a task predicts, such as "'plural' against 'singular'"."""
    label = comparison.get("label", "label")
    if task == "prediction":
        return "{!r}, from {:g} to {:g}".format(label, *comparison["range"])
    if task == "chances":
        return f"{len(comparison['classes'])} classes of {label!r}"
    if task == "all_tokens" and ("claims_only" in comparison["tasks"] or not comparison["negative"]):
        return f"{comparison['positive']!r} against all other {example_noun(comparison)}s"
    return f"{comparison['positive']!r} against {comparison['negative']!r}"


def example_noun(comparison: Comparison) -> str:
    """Returns what one example is: a "token", a "span" or a "text"."""
    if not comparison.get("pooled"):
        return "token"
    return "span" if comparison["labels"]["has_spans"] else "text"


def tables_of(comparison: Comparison, name: str) -> list[Table]:
    """Returns the tables of the task with this name: the probes' scores, any classes, and the blocks."""
    task = tasks_of(comparison)[name]
    scores = _scores_table(comparison, name)
    if "latching" in task:
        blocks = task["latching"]["blocks"]
        title = "The blocks that group_lasso reads"
        return [scores, _blocks_table(comparison, title, blocks, _latching_notes(task["latching"]))]
    if "by_class" in task:
        note = f"best_block reads block {task['block']}, and shared_blocks reads {_listed(task['shared_blocks'])}."
        blocks = [{"block": block} for block in named_blocks(comparison)]
        return [scores, _classes_table(task), _blocks_table(comparison, "The blocks that are read", blocks, [note])]
    note = f"The best block is {task['block']}, and greedy_blocks reads {_listed(task['probe']['units'])}."
    return [scores, _blocks_table(comparison, "The best blocks in training", task["blocks"], [note])]


def _probe_meanings(comparison: Comparison, task: Comparison) -> dict[str, str]:
    """Returns what each of a task's probes reads."""
    units = comparison["units"]
    example = example_noun(comparison)
    saved_counts = [len(probe["units"]) for probe in saved_probes(task)]
    is_saved = "This is the probe that --out saves."
    if min(saved_counts) < units:
        is_saved = f"It may read {units}, but no other block adds anything. {is_saved}"
    words = {
        "units": units,
        "blocks": _blocks([units]),
        "saved_blocks": _blocks(saved_counts),
        "shared_blocks": _blocks([len(task.get("shared_blocks", ()))]),
        "is_saved": is_saved,
        "for_each": " for each class" if "by_class" in task else "",
        "example": example,
    }
    meanings = {name: sentence.format(**words) for name, sentence in _PROBES.items()}
    if comparison.get("pooled"):
        meanings["position"] = "A control: only the position of the last token, which for a whole text is its length."
        meanings["dense"] = f"All dimensions of the {example}'s mean activation, with no dictionary."
    return {name: meanings[name] for name in task["intervals"]}


def _scores_table(comparison: Comparison, name: str) -> Table:
    task = tasks_of(comparison)[name]
    metric = METRICS[comparison["kind"]]
    sizes = task["tokens"]
    title = f"Predicting {task_title(comparison, name)}, on {sizes['test']:,} test {example_noun(comparison)}s"
    notes = []
    if "positive_share" in sizes:
        notes.append(f"This is the task {name}. Of its test examples, {sizes['positive_share']:.0%} are positive.")
    if "by_class" in task:
        largest = max(row["test_tokens"] for row in task["by_class"]) / sizes["test"]
        notes.append(f"Always naming the largest class has an accuracy of {largest:.1%}.")
    if "token_identity" not in task[metric.key]:
        notes.append(f"token_identity is left out, since no test {example_noun(comparison)} is in the training data.")
    rows = []
    for probe, score in task[metric.key].items():
        with_interval = "{:.3f} ({:.3f} to {:.3f})".format(score, *task["intervals"][probe])
        others = {key: task[key][probe] for key in ("accuracy", "spearman") if key in task}
        rows.append({"Probe": probe, metric.name: with_interval} | others)
    legend = {metric.name: f"{metric.meaning} In brackets: a 95% interval."} | _probe_meanings(comparison, task)
    return _table(title, rows, notes, legend)


def _classes_table(task: Comparison) -> Table:
    shown = [name for name in ("group_lasso", "best_block", "sae_latents", "dense") if name in task["auroc"]]
    rows = [
        {"Class": repr(row["class"]), "Test examples": f"{row['test_tokens']:,}"}
        | {name: f"{row['auroc'][name]:.3f}" for name in shown}
        | {"Blocks of group_lasso": _listed(row["probe"]["units"])}
        for row in task["by_class"]
    ]
    return _table("The AUROC of each class against the others", rows, [], {})


def _blocks_table(comparison: Comparison, title: str, blocks: Sequence[Mapping[str, Any]], notes: list[str]) -> Table:
    rows = []
    for block in blocks:
        rows.append({"Block": block["block"]} | {key: block[key] for key in _COLUMNS if key in block})
        if "top_tokens" in comparison:
            rows[-1]["top_tokens"] = list(map(repr, comparison["top_tokens"][str(block["block"])]))
    return _table(title, rows, notes, {})


def _latching_notes(latching: Mapping[str, Any]) -> list[str]:
    notes = []
    if latching["directions"]:
        sentence = "AUROC from these blocks' main axes alone: {dominant:.3f}. From their other axes: {others:.3f}."
        notes.append(sentence.format(**latching["directions"]))
    if "tilts" in latching:
        sentences = (
            "The tilts of the best {blocks} blocks, added into one direction, have an AUROC of {assembled_auroc:.3f}.",
            "Their median cosine with the activations' own class difference, inside each block, is "
            "{median_cosine_in_block:.2f}.",
        )
        notes += [sentence.format(**latching["tilts"]) for sentence in sentences]
    return notes


def _table(title: str, rows: Sequence[Mapping[str, Any]], notes: list[str], legend: dict[str, str]) -> Table:
    """Formats rows that have the same keys. A key that is not one of `_COLUMNS` is its own heading."""
    columns = [_COLUMNS.get(key, (key, "", "")) for key in rows[0]]
    cells = [[_cell(value, style) for value, (_, style, _) in zip(row.values(), columns, strict=True)] for row in rows]
    meanings = {heading: meaning for heading, _, meaning in columns if meaning}
    return Table(title, [heading for heading, _, _ in columns], cells, meanings | legend, notes)


def _cell(value: Any, style: str) -> str:
    values = value if isinstance(value, list) else [value]
    return " ".join(format(each, style) for each in values if each is not None)


def _listed(blocks: Sequence[int]) -> str:
    return ", ".join(map(str, blocks))


def _blocks(counts: Sequence[int]) -> str:
    if min(counts) < max(counts):
        return f"{min(counts)} to {max(counts)} blocks"
    return "1 block" if counts[0] == 1 else f"{counts[0]} blocks"
