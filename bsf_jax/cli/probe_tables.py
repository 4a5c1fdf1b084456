"""The text that `bsf probe` prints."""

from collections.abc import Mapping
from typing import Any

from bsf_jax.analysis.probing.results import tables_of, tasks_of
from bsf_jax.report.columns import legend, table

Result = Mapping[str, Any]

_SHOWN_CLASSES = 3  # for each token of a scored text


def format_comparison(result: Result) -> str:
    """Returns the tables of each task. A legend leaves out what an earlier one has said."""
    sections = []
    said: set[tuple[str, str]] = set()
    for name, task in tasks_of(result).items():
        for each in tables_of(result, name):
            sections.append("\n".join([f"{each.title}:", table(each.headings, each.rows), *each.notes]))
            if unsaid := dict(item for item in each.legend.items() if item not in said):
                sections[-1] += f"\n{legend(unsaid)}"
            said.update(each.legend.items())
        if subsets := task.get("subsets"):
            sections.append("\n".join(_on_one_file(file, aurocs) for file, aurocs in subsets.items()))
    sections += result.get("skipped", [])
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


def _on_one_file(file: str, aurocs: Mapping[str, float]) -> str:
    if not aurocs:
        return f"{file} has no AUROC of its own, since its test examples do not have both classes."
    return f"AUROC on {file}: group_lasso {aurocs['group_lasso']:.3f}, dense {aurocs['dense']:.3f}."
