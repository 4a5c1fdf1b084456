"""Finds the runs in a folder, and gives the status of each. `bsf status` shows them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.jobs import sweep
from bsf_jax.jobs.status import CANCEL, STATUS, Status, observe, observe_all
from bsf_jax.jobs.workdir import RECORD, Workdir

_MAX_DEPTH = 3  # of the folders that are searched for runs


def statuses_in(folder: Path) -> dict[Path, Status]:
    """Returns the status of each run in a folder, which may be a run, a harvest, a sweep, or a folder of those."""
    if not folder.exists():
        raise BsfError(f"{folder} does not exist. A job that still waits in a queue has not made it yet.")
    runs = list(_find_runs(folder, _MAX_DEPTH))
    if not runs:
        raise BsfError(f"{folder} holds no run, harvest or sweep.")
    return {run: _corrected(run, status) for run, status in zip(runs, observe_all(runs), strict=True)}


def status_of(run: Path) -> Status:
    """Returns the status of one run."""
    return _corrected(run, observe(run))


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


def _corrected(run: Path, status: Status) -> Status:
    """Corrects the status of a run's last job by what the folders show.

    A run that has exported is finished, however its last job ended. A run of a cancelled sweep will never begin.
    """
    workdir = Workdir(run)
    if workdir.is_finished:
        metrics = files.read_json(workdir.summary)["metrics"]
        return Status("finished", step=metrics["step"], steps=metrics["step"], fvu=metrics.get("eval_fvu", status.fvu))
    if status.state == "pending" and (run.parent / sweep.MANIFEST).exists() and (run.parent / CANCEL).exists():
        return dataclasses.replace(status, state="cancelled")
    return status
