"""Collects the results of a sweep's runs, as the rows of a table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bsf_jax.config import from_settings
from bsf_jax.formats import files
from bsf_jax.jobs import sweep
from bsf_jax.jobs.overview import statuses_in
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.kinds import KINDS

_PLACE_FIELDS = ("data.model", "data.revision", "data.layer", "data.site")
_INPUT_FIELDS = ("data.path", "data.text", "data.images")


def sweep_results(folder: Path) -> list[dict[str, Any]]:
    """Returns a row for each run of a sweep: its state, its settings, its sparsity and its held-out FVU.

    A row's `site` holds those of its settings that decide which activations it is scored on. `best` compares only the
    runs of one site, since some activations are harder to reconstruct than others.
    """
    settings = sweep.settings_by_run(folder)
    sites = _sites(folder, list(settings))
    rows: list[dict[str, Any]] = []
    for run, status in statuses_in(folder).items():
        metrics = files.read_json(Workdir(run).summary)["metrics"] if status.state == "finished" else {}
        rows.append(
            {
                "run": run.name,
                "state": status.state,
                "settings": settings[run.name],
                "site": sites[run.name],
                **_sparsity(run, metrics),
                "eval_fvu": metrics.get("eval_fvu"),
                "dead": metrics.get("dead"),
                "cause": status.cause,
            }
        )
    for rivals in by_site(rows):
        are_best = best_at_each_sparsity([row["active_latents"] for row in rivals], [row["eval_fvu"] for row in rivals])
        for row, is_best in zip(rivals, are_best, strict=True):
            row["best"] = is_best
    return rows


def by_site(rows: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Returns the rows of each site, in the order in which the sites first appear."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(tuple(row["site"].items()), []).append(row)
    return list(groups.values())


def best_at_each_sparsity(active_latents: Sequence[float | None], fvus: Sequence[float | None]) -> list[bool]:
    """Returns whether each run has the lowest FVU of those with as many active latents, to the nearest whole number.

    >>> best_at_each_sparsity([32, 31.8, 64, 64], [0.3, 0.2, 0.1, None])
    [False, True, True, False]
    """
    best: dict[int, tuple[float, int]] = {}  # for each sparsity, the lowest FVU and the index of its run
    for index, (latents, fvu) in enumerate(zip(active_latents, fvus, strict=True)):
        if latents is not None and fvu is not None:
            best[round(latents)] = min((fvu, index), best.get(round(latents), (fvu, index)))
    winners = {index for _, index in best.values()}
    return [index in winners for index in range(len(fvus))]


def _sites(folder: Path, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Returns each run's values of the fields that choose its held-out activations, and that differ among the runs."""
    configs = {name: sweep.config_of(folder / name) for name in names}
    fields = [*_PLACE_FIELDS, "eval.path"]
    if not all(config.eval.path for config in configs.values()):  # then they are held out of the training data
        fields += _INPUT_FIELDS
    differing = [key for key in fields if len({config[key] for config in configs.values()}) > 1]
    return {name: {key: config[key] for key in differing} for name, config in configs.items()}


def _sparsity(run: Path, metrics: dict[str, Any]) -> dict[str, float | None]:
    """Returns how many blocks and latents are active for a token. Where k is only a target, they are measured."""
    model = from_settings(Workdir(run).settings(sweep.config_of(run))).model
    is_known = model.kind in KINDS and model.k and model.block_size  # a warm start knows these once it has begun
    if is_known and not KINDS[model.kind].is_thresholded:
        return {"active_blocks": model.k, "active_latents": metrics.get("active_latents", model.k * model.block_size)}
    if not metrics:
        return {"active_blocks": None, "active_latents": None}
    blocks = metrics.get("eval_active_blocks")  # the first release's summaries hold the target under `active_blocks`
    if blocks is None:  # the run had no evaluation, so its last training step is used
        lines = map(json.loads, files.read_bytes(run / "metrics.jsonl").splitlines())
        blocks = [line["active_blocks"] for line in lines if "active_blocks" in line][-1]
    return {"active_blocks": blocks, "active_latents": blocks * model.block_size}
