"""The tables that `bsf probe` prints, each with a legend."""

from collections.abc import Mapping, Sequence
from typing import Any

from bsf_jax.analysis.probing.meanings import TILT_COLUMNS, TOP_TOKENS, example_noun, probe_meanings, task_title
from bsf_jax.cli.arguments import cell, table
from bsf_jax.cli.legends import legend

Result = Mapping[str, Any]

_SHOWN_CLASSES = 3  # for each token of a scored text


def format_comparison(result: Result) -> str:
    """Returns each probe's score on held-out data, and then the blocks that were chosen."""
    sections = {"two_classes": _two_classes, "many_classes": _many_classes, "number": _number}[result["kind"]](result)
    if result["figure"]:
        sections.append(f"The picture is in {result['figure']}.")
    else:
        sections.append("To draw the best block's codes, add --figure FILE.png or --out DIR.")
    return "\n\n".join(sections)


def format_scores(result: Result) -> str:
    """Returns a row for each token of a scored text, and for a pooled probe, one for the whole text."""
    headings = {
        "all_tokens": f"Chance of {result.get('positive')!r}",
        "claims_only": f"The same, if it is either that or {result.get('negative')!r}",
        "chances": "The likeliest classes, and their chances",
        "prediction": f"Predicted {result.get('label')}",
    }
    tasks = [task for task in headings if task in result]
    rows = []
    for i, token in enumerate(result["tokens"]):
        cells = [_score_cell(result, result[task][i]) for task in tasks]
        if result["kind"] != "two_classes" and not result["blocks_fire"][i] and cells != ["masked"]:
            cells = ["-"]
        rows.append([repr(token), *cells])
    notes = []
    if "whole_text" in result:
        rows.append(["Whole text", *(_score_cell(result, result["whole_text"][task]) for task in tasks)])
        notes.append("The probe was fitted on whole texts or spans. The rows for single tokens show where it reads.")
    if result["kind"] != "two_classes":
        notes.append("A dash means that none of the probe's blocks fires on the token.")
    if result["last_token"]:
        notes.append("The probe was fitted on the last token of each text or span, so use the last score.")
    return "\n".join([table(["Token", *(headings[task] for task in tasks)], rows), *notes])


def _score_cell(result: Result, score: Any) -> str:
    if score is None:
        return "masked"
    if result["kind"] == "many_classes":
        likeliest = sorted(zip(score, result["classes"], strict=True), reverse=True)[:_SHOWN_CLASSES]
        return ", ".join(f"{name!r} {chance:.2f}" for chance, name in likeliest)
    return format(score, ".2f" if result["kind"] == "two_classes" else ".5g")


def _two_classes(result: Result) -> list[str]:
    tasks = result["tasks"]
    rows = [[name, *(_with_interval(task, "auroc", name) for task in tasks.values())] for name in result["auroc"]]
    meanings = {}
    for name, task in tasks.items():
        share = task["tokens"]["positive_share"]
        meanings[name] = f"{task_title(result, name)}: {_test_size(result, task)}, {share:.0%} of them positive."
    return [
        f"AUROC for {result['positive']!r}, on held-out documents. 0.5 is chance, and 1 is perfect. "
        "In brackets: a 95% interval.",
        table(["Probe", *tasks], rows),
        _legend("Columns", meanings),
        _legend("What each probe reads", probe_meanings(result)),
        *(_blocks_of_task(result, name) for name in tasks),
        _legend("Columns", TILT_COLUMNS),
        *result["skipped"],
    ]


def _blocks_of_task(result: Result, name: str) -> str:
    task = result["tasks"][name]
    latching = task["latching"]
    rows = [
        [
            str(block["block"]),
            cell(block["degrees"], ".1f"),
            cell(block["q"], ".0%"),
            cell(block["advantage"], ".0f"),
            " ".join(f"{share:.0%}" for share in block["weight_by_axis"]),
            " ".join(f"{share:.0%}" for share in block["energy_by_axis"]),
            _top_tokens(result, block["block"]),
        ]
        for block in latching["blocks"]
    ]
    lines = [
        f"The blocks that group_lasso reads for {name} ({task_title(result, name)}):",
        table(["Block", "Tilt", "Positive", "Advantage", "Weight", "Energy", "Top tokens"], rows),
    ]
    if latching["directions"]:
        sentence = "AUROC from these blocks' main axes alone: {dominant:.3f}. From their other axes: {others:.3f}."
        lines.append(sentence.format(**latching["directions"]))
    if "tilts" in latching:
        sentence = (
            "The tilts of the best {blocks} blocks, added into one direction, have an AUROC of {assembled_auroc:.3f}.\n"
            "Their median cosine with the activations' own class difference, inside each block, is "
            "{median_cosine_in_block:.2f}."
        )
        lines.append(sentence.format(**latching["tilts"]))
    for file, aurocs in task["subsets"].items():
        if aurocs:
            lines.append(f"AUROC on {file}: group_lasso {aurocs['group_lasso']:.3f}, dense {aurocs['dense']:.3f}.")
        else:
            lines.append(f"{file} has no AUROC of its own, since its test examples do not have both classes.")
    return "\n".join(lines)


def _many_classes(result: Result) -> list[str]:
    probe_rows = [
        [name, _with_interval(result, "auroc", name), f"{result['accuracy'][name]:.1%}"] for name in result["auroc"]
    ]
    largest_class = max(row["test_tokens"] for row in result["by_class"]) / result["tokens"]["test"]
    shown = [name for name in ("group_lasso", "best_block", "sae_latents", "dense") if name in result["auroc"]]
    class_rows = [
        [
            repr(row["class"]),
            f"{row['test_tokens']:,}",
            *(f"{row['auroc'][name]:.3f}" for name in shown),
            _listed(row["probe"]["units"]),
        ]
        for row in result["by_class"]
    ]
    block_rows = [[block, _top_tokens(result, block)] for block in result["top_tokens"]]
    columns = {
        "Mean AUROC": "Of each class against the others, averaged. 0.5 is chance. In brackets: a 95% interval.",
        "Accuracy": f"How often the likeliest class is right. Always naming the largest gives {largest_class:.1%}.",
    }
    return [
        f"{len(class_rows)} classes of {result['label']!r}, on {_test_size(result, result)} from held-out documents.",
        table(["Probe", *columns], probe_rows),
        _legend("Columns", columns),
        _legend("What each probe reads", probe_meanings(result)),
        "The AUROC of each class against the others:\n"
        + table(["Class", "Test examples", *shown, "Blocks of group_lasso"], class_rows),
        f"best_block reads block {result['block']}, and shared_blocks reads {_listed(result['shared_blocks'])}.",
        table(["Block", "Top tokens, where it fires most strongly in the held-out texts"], block_rows),
    ]


def _number(result: Result) -> list[str]:
    probe_rows = [
        [name, _with_interval(result, "r2", name), cell(result["spearman"][name], ".3f")] for name in result["r2"]
    ]
    block_rows = [
        [
            str(row["block"]),
            f"{row['r2']:.3f}",
            f"{row['active_share']:.0%}",
            cell(row["spearman_where_active"], ".3f"),
            _top_tokens(result, row["block"]),
        ]
        for row in result["blocks"]
    ]
    probe_columns = {
        "R^2": "The share of the labels' variance that is explained. 1 is perfect, and 0 or less is no better than "
        "their mean. In brackets: a 95% interval.",
        "Spearman": "The rank correlation of predictions and labels. It is empty if the predictions are all the same.",
    }
    block_columns = {
        "R^2 alone": "With only this block, read linearly.",
        "Fires on": "The share of the test examples on which the block is active.",
        "Spearman there": "The rank correlation on those examples.",
        "Top tokens": TOP_TOKENS,
    }
    low, high = result["range"]
    return [
        f"Predicting {result['label']!r}, from {low:g} to {high:g}, on {_test_size(result, result)} from held-out "
        f"documents. The best block is {result['block']}.",
        table(["Probe", *probe_columns], probe_rows),
        _legend("Columns", probe_columns),
        _legend("What each probe reads", probe_meanings(result)),
        f"The best single blocks in training, and those of greedy_blocks ({_listed(result['probe']['units'])}):\n"
        + table(["Block", *block_columns], block_rows),
        _legend("Columns", block_columns),
    ]


def _test_size(result: Result, task: Result) -> str:
    return f"{task['tokens']['test']:,} test {example_noun(result)}s"


def _with_interval(task: Result, metric: str, probe: str) -> str:
    if probe not in task[metric]:
        return ""
    low, high = task["intervals"][probe]
    return f"{task[metric][probe]:.3f} ({low:.3f} to {high:.3f})"


def _top_tokens(result: Result, block: int | str) -> str:
    return " ".join(map(repr, result["top_tokens"][str(block)]))


def _listed(blocks: Sequence[int]) -> str:
    return ", ".join(map(str, blocks))


def _legend(title: str, meanings: Mapping[str, str]) -> str:
    return f"{title}:{legend(meanings)}"
