"""Collects the results of a sweep's runs, as the rows of a table."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, from_settings
from bsf_jax.formats import files
from bsf_jax.jobs import sweep
from bsf_jax.jobs.overview import statuses_in
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.kinds import KINDS

_SITE_FIELDS = ["data.model", "data.revision", "data.layer", "data.site", "eval.path"]
_INPUT_FIELDS = ["data.path", "data.text", "data.images"]


def sweep_results(folder: Path) -> list[dict[str, Any]]:
    """Returns a row for each run of a sweep: its state, its settings, its sparsity and its held-out FVU.

    A row's `site` holds those of its settings that decide which activations it is scored on. `best` compares only the
    runs of one site, since some activations are harder to reconstruct than others.
    """
    settings = settings_by_run(folder)
    configs = {name: sweep.config_of(folder / name) for name in settings}
    has_own_evaluation = all(config.eval.path for config in configs.values())  # or else training data is held out
    differing = _differing(configs.values(), _SITE_FIELDS if has_own_evaluation else _SITE_FIELDS + _INPUT_FIELDS)
    rows: list[dict[str, Any]] = []
    for run, status in statuses_in(folder).items():
        workdir = Workdir(run)
        metrics = files.read_json(workdir.summary)["metrics"] if status.state == "finished" else {}
        rows.append(
            {
                "run": run.name,
                "state": status.state,
                "settings": settings[run.name],
                "site": {key: configs[run.name][key] for key in differing},
                **_sparsity(workdir, configs[run.name], metrics),
                "eval_fvu": metrics.get("eval_fvu"),
                "dead": metrics.get("dead"),
                "cause": status.cause,
                "best": False,
            }
        )
    for rivals in by_site(rows):
        mark_best([row for row in rivals if row["eval_fvu"] is not None], "eval_fvu")
    return rows


def settings_by_run(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns each run's values of the swept fields, and of any other field in which calls of the sweep differed.

    A setting that was left to be derived, such as a learning rate of 0, has its derived value once the run has started.
    """
    swept = sweep.read_sweep(folder)
    configs = {name: sweep.config_of(folder / name) for name in swept}
    deciding = [key for key, field in FIELDS.items() if not field.may_change or key.startswith(("data.", "eval.path"))]
    keys = set(_differing(configs.values(), deciding)).union(*swept.values())
    settings = {}
    for name, config in configs.items():
        workdir = Workdir(folder / name)
        values = workdir.settings(config)
        derived = workdir.record.get("derived", {})
        settings[name] = {key: value or derived.get(key, value) for key, value in values.items() if key in keys}
    return settings


def by_site(rows: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Returns the rows of each site, in the order in which the sites first appear."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(tuple(row["site"].items()), []).append(row)
    return list(groups.values())


def mark_best(rows: Sequence[dict[str, Any]], fvu: str) -> None:
    """Sets `best` in each row: whether its value under `fvu` is the lowest at its whole number of active latents."""
    best: dict[int, dict[str, Any]] = {}
    for row in sorted(rows, key=lambda row: row[fvu]):
        row["best"] = best.setdefault(round(row["active_latents"]), row) is row


def _differing(configs: Collection[ConfigDict], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({config[key] for config in configs}) > 1]


def _sparsity(workdir: Workdir, config: ConfigDict, metrics: dict[str, Any]) -> dict[str, float | None]:
    """Returns how many blocks and latents are active for a token. Where k is only a target, they are measured."""
    model = from_settings(workdir.settings(config)).model
    is_known = model.kind in KINDS and model.k and model.block_size  # a warm start knows these once it has begun
    if is_known and KINDS[model.kind].rule.cut == "top_k":
        return {"active_blocks": model.k, "active_latents": metrics.get("active_latents", model.k * model.block_size)}
    if not metrics:
        return {"active_blocks": None, "active_latents": None}
    blocks = metrics.get("eval_active_blocks")  # the first release's summaries hold the target under `active_blocks`
    if blocks is None:  # the run had no evaluation, so its last training step is used
        lines = map(json.loads, files.read_bytes(workdir.folder / "metrics.jsonl").splitlines())
        blocks = [line["active_blocks"] for line in lines if "active_blocks" in line][-1]
    return {"active_blocks": blocks, "active_latents": blocks * model.block_size}
