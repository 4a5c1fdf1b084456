"""Finds the runs in a folder, and says how each stands."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.jobs import sweep
from bsf_jax.jobs.status import CANCEL, STATUS, Status, observe, observe_all
from bsf_jax.jobs.workdir import RECORD, Workdir
from bsf_jax.kinds import KINDS

_DEEPEST = 3


def survey(folder: Path) -> dict[Path, Status]:
    """The folder may be a run, a harvest, a sweep, or a folder of those."""
    if not folder.exists():
        raise BsfError(f"{folder} does not exist. A job that still waits in a queue has not made it yet.")
    runs = list(_find_runs(folder, _DEEPEST))
    if not runs:
        raise BsfError(f"{folder} holds no run, harvest or sweep.")
    return {run: _completed(run, status) for run, status in zip(runs, observe_all(runs), strict=True)}


def has_ended(folder: Path) -> bool:
    """Returns whether no run of a sweep's last call is waiting or alive."""
    # Later runs start later, so one look usually tells.
    runs = (folder / name for name in reversed(sweep.latest_runs(folder)))
    statuses = (_completed(run, observe(run)) for run in runs)
    return not any(status.state == "pending" or status.is_alive for status in statuses)


def sweep_results(folder: Path) -> list[dict[str, Any]]:
    """Returns a row for each run of a sweep."""
    settings = sweep.settings_by_run(folder)
    rows = []
    for run, status in survey(folder).items():
        metrics = files.read_json(Workdir(run).summary)["metrics"] if status.state == "finished" else {}
        rows.append(
            {
                "run": run.name,
                "state": status.state,
                "settings": settings[run.name],
                **_sparsity(run, metrics),
                "eval_fvu": metrics.get("eval_fvu"),
                "dead": metrics.get("dead"),
                "cause": status.cause,
            }
        )
    return rows


def _sparsity(run: Path, metrics: dict[str, Any]) -> dict[str, float | None]:
    """Returns the blocks and latents that are active for a token. Where k is only a target, they are measured."""
    model = sweep.config_of(run).model
    if not KINDS[model.kind].is_thresholded:
        return {"active_blocks": model.k, "active_latents": metrics.get("active_latents", model.k * model.block_size)}
    if not metrics:
        return {"active_blocks": None, "active_latents": None}
    # The first release's summaries hold the target under `active_blocks`.
    blocks = metrics.get("eval_active_blocks")
    if blocks is None:  # it had no evaluation
        lines = map(json.loads, files.read_bytes(run / "metrics.jsonl").splitlines())
        blocks = [line["active_blocks"] for line in lines if "active_blocks" in line][-1]
    return {"active_blocks": blocks, "active_latents": blocks * model.block_size}


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    names = paths.names_in(folder)
    if sweep.MANIFEST in names:
        yield from (folder / name for name in sweep.read_sweep(folder))
    elif STATUS in names or RECORD in names:
        yield folder
    elif depth:
        for name in names:
            if not name.startswith(".") and (folder / name).is_dir():
                yield from _find_runs(folder / name, depth - 1)


def _completed(run: Path, status: Status) -> Status:
    """A run that has exported is finished, whatever became of its last job."""
    workdir = Workdir(run)
    if workdir.is_finished:
        metrics = files.read_json(workdir.summary)["metrics"]
        return Status("finished", metrics["step"], metrics["step"], fvu=metrics.get("eval_fvu", status.fvu))
    if status.state == "pending" and (run.parent / sweep.MANIFEST).exists() and (run.parent / CANCEL).exists():
        return dataclasses.replace(status, state="cancelled")
    return status
