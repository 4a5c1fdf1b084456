"""The tables that `bsf probe` prints, each with a legend."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from bsf_jax.cli.arguments import cell, table

_WIDTH = 120
_PROBES = {
    "group_lasso": "{n} blocks, chosen by a group lasso. This is the probe that --out saves.",
    "group_lasso_one_number": "The same blocks, each reduced to the one direction that the probe reads.",
    "direction_aware": "The {n} blocks in which the classes' mean codes are furthest apart.",
    "iterative_pruning": "The {n} blocks that remain when the weakest of many are dropped, again and again.",
    "activation_strength": "The {n} blocks whose norms differ most between the classes.",
    "block_norms": "Only the norms of the {n} blocks that fire most on the class, without their directions.",
    "sae_latents": "{n} of the SAE's latents, chosen in the same way as the blocks of the first row.",
    "residual_dimensions": "{n} dimensions of the activations, chosen in the same way as the blocks of the first row.",
    "dense": "All dimensions of the activations, with no dictionary: about the best that a linear probe can do.",
    "position": "A control: only the token's position in its text.",
    "shuffled_labels": "A control: the first row again, on shuffled labels. It shows what chance gives.",
}
_BLOCK_COLUMNS = {
    "Tilt": "The angle between the two classes' mean codes in the block, on test data. Noise gives about 0. "
    "It is empty if the block fires on under 10 tokens of a class.",
    "Positive": "Of the labelled test tokens on which the block fires, the share that are {positive!r}.",
    "Advantage": "How many times more signal to noise the block is predicted to have than an SAE's latent that "
    "absorbs the tilt: 1 / (that share * tan(tilt)).",
    "Weight, Energy": "How the probe's weight and the block's energy divide among the block's principal axes, "
    "main axis first.",
}


def format_comparison(result: Mapping[str, Any]) -> str:
    """Returns the AUROC of each probe, and then the blocks that each task's probe reads."""
    tasks = result["tasks"]
    rows = [[name, *(_auroc_cell(task, name) for task in tasks.values())] for name in result["auroc"]]
    meanings = {name: f"{_task_title(result, name)}, on {_test_size(task)}." for name, task in tasks.items()}
    parts = [
        f"AUROC for {result['positive']!r}, on held-out documents. 0.5 is chance, and 1 is perfect. "
        "In brackets: a 95% interval.",
        table(["Probe", *tasks], rows),
        _legend("Columns", meanings),
        _probe_legend(result["auroc"], result["units"]),
        *(_format_task(result, name) for name in tasks),
        _legend("Columns", {name: text.format(**result) for name, text in _BLOCK_COLUMNS.items()}),
        *result["skipped"],
    ]
    return "\n\n".join(parts)


def format_scores(result: Mapping[str, Any]) -> str:
    """Returns a row for each token of a scored text."""
    headings = {
        "all_tokens": f"Chance of {result['positive']!r}",
        "claims_only": f"The same, if it is either that or {result['negative']!r}",
    }
    tasks = [task for task in headings if task in result]
    rows = []
    for i, token in enumerate(result["tokens"]):
        rows.append([repr(token), *(cell(result[task][i], ".2f") or "masked" for task in tasks)])
    lines = [table(["Token", *(headings[task] for task in tasks)], rows)]
    if result["last_token"]:
        lines.append("The probe was fitted on the last token of each span. Read the last one that is not masked.")
    return "\n".join(lines)


def _task_title(result: Mapping[str, Any], task: str) -> str:
    others = "all other tokens" if task == "all_tokens" else f"{result['negative']!r}, among labelled tokens"
    return f"{result['positive']!r} against {others}"


def _test_size(task: Mapping[str, Any]) -> str:
    return "{test:,} test tokens, {positive_share:.0%} of them positive".format(**task["tokens"])


def _auroc_cell(task: Mapping[str, Any], probe: str) -> str:
    if probe not in task["auroc"]:
        return ""
    low, high = task["intervals"][probe]
    return f"{task['auroc'][probe]:.3f} ({low:.3f} to {high:.3f})"


def _format_task(result: Mapping[str, Any], name: str) -> str:
    task = result["tasks"][name]
    latching = task["latching"]
    rows = [
        [
            str(block["block"]),
            "" if block["degrees"] is None else f"{block['degrees']:.1f} degrees",
            cell(block["q"], ".0%"),
            cell(block["advantage"], ".0f"),
            " ".join(f"{share:.0%}" for share in block["weight_by_axis"]),
            " ".join(f"{share:.0%}" for share in block["energy_by_axis"]),
        ]
        for block in latching["blocks"]
    ]
    lines = [
        f"The blocks that group_lasso reads for {name} ({_task_title(result, name)}):",
        table(["Block", "Tilt", "Positive", "Advantage", "Weight", "Energy"], rows),
    ]
    if latching["directions"]:
        sentence = (
            "AUROC from these blocks' main axes alone: {dominant:.3f}. From their other axes alone: {others:.3f}."
        )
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
            lines.append(
                f"AUROC on {file} alone: group_lasso {aurocs['group_lasso']:.3f}, dense {aurocs['dense']:.3f}."
            )
        else:
            lines.append(f"{file} has no AUROC of its own, since its test tokens are all of one class.")
    return "\n".join(lines)


def _probe_legend(names: Iterable[str], units: int) -> str:
    return _legend("What each probe reads", {name: _PROBES[name].format(n=units) for name in names})


def _legend(title: str, meanings: Mapping[str, str]) -> str:
    """Returns names and their meanings in two columns, under a title."""
    indent = 4 + max(map(len, meanings))
    lines = [
        textwrap.fill(meaning, _WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent)
        for name, meaning in meanings.items()
    ]
    return "\n".join([f"{title}:", *lines])
