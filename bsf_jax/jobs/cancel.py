"""Cancels a run, a harvest or a sweep, by leaving a request in its folder."""

import logging
import time
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.jobs.overview import statuses_in
from bsf_jax.jobs.status import CANCEL, request_cancel
from bsf_jax.jobs.sweep import MANIFEST

_log = logging.getLogger(__name__)


def cancel(folder: Path, wait: bool) -> None:
    """Asks the jobs in a folder to save their work and stop. With `wait`, it returns only once they have."""
    statuses = statuses_in(folder)
    if (folder / MANIFEST).exists():
        files.write_json(folder / CANCEL, {})  # for the sweep's runs that have not begun
    elif folder not in statuses:
        raise BsfError(f"{folder} holds {len(statuses)} runs, and is not a sweep. Name the one to cancel.")
    elif not statuses[folder].is_alive:
        state = statuses[folder].state
        raise BsfError(f"{folder} is {state}, not running. If a scheduler will start it, cancel it there.")

    asked_jobs = set()
    while True:  # a job may be restarted in the meantime, and then needs a new request
        alive = {run: status for run, status in statuses_in(folder).items() if status.is_alive}
        for run, status in alive.items():
            if status.job not in asked_jobs:
                asked_jobs.add(status.job)
                request_cancel(run, status)
                _log.info(f"Asked {run} to save and stop.")
        if not (alive and wait):
            return
        time.sleep(1)
