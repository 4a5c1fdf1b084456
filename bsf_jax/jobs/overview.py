"""The jobs in a folder, seen from outside: how each stands, and how to cancel them."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.jobs import sweep
from bsf_jax.jobs.status import CANCEL, STATUS, Status, observe, observe_all
from bsf_jax.jobs.workdir import RECORD, Workdir

_MAX_DEPTH = 3  # of the folders that are searched for runs
_log = logging.getLogger(__name__)


def statuses_in(folder: Path) -> dict[Path, Status]:
    """Returns the status of each run in a folder, which may be a run, a harvest, a sweep, or a folder of those."""
    if not folder.exists():
        raise BsfError(f"{folder} does not exist. A job that still waits in a queue has not made it yet.")
    runs = list(_find_runs(folder, _MAX_DEPTH))
    if not runs:
        raise BsfError(f"{folder} holds no run, harvest or sweep.")
    return {run: _corrected(run, status) for run, status in zip(runs, observe_all(runs), strict=True)}


def has_ended(folder: Path) -> bool:
    """Returns whether every run of a sweep's last call has ended."""
    latest_first = (folder / name for name in reversed(sweep.latest_runs(folder)))  # so one look usually tells
    return all(_corrected(run, observe(run)).has_ended for run in latest_first)


def cancel(folder: Path, wait: bool) -> dict[Path, Status]:
    """Asks the jobs in a folder to save and stop, and returns their statuses. With `wait`, they have ended by then."""
    statuses = statuses_in(folder)
    if (folder / sweep.MANIFEST).exists():
        files.write_json(folder / CANCEL, {})  # for the sweep's runs that have not begun
    elif folder not in statuses:
        raise BsfError(f"{folder} holds {len(statuses)} runs, and is not a sweep. Name the one to cancel.")
    elif not statuses[folder].is_alive:
        state = statuses[folder].state
        raise BsfError(f"{folder} is {state}, not running. If a scheduler will start it, cancel it there.")

    asked_jobs = set()
    while True:  # a job may be restarted in the meantime, and then needs a new request
        statuses = statuses_in(folder)
        for run, status in statuses.items():
            if status.is_alive and status.job not in asked_jobs:
                asked_jobs.add(status.job)
                files.write_json(run / CANCEL, {"job": status.job})  # so that it never stops a later job there
                _log.info(f"Asked {run} to save and stop.")
        if not (wait and any(status.is_alive for status in statuses.values())):
            return statuses
        time.sleep(1)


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
