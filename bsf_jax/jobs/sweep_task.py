"""Runs one task of a sweep. A task is a job that trains one run, or several that share a stream of activations."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from bsf_jax.devices import hosts
from bsf_jax.errors import BAD_INPUT, CANCELLED, STOPPED, Cancelled, Stopped, exit_code_of
from bsf_jax.formats.paths import PathLike
from bsf_jax.jobs import sweep
from bsf_jax.jobs.overview import status_of
from bsf_jax.jobs.status import CANCEL

_log = logging.getLogger(__name__)


def run_task(
    folder: Path,
    names: Sequence[str],
    train: Callable[[Mapping[PathLike, ConfigDict]], Sequence[object]],
    write_results: Callable[[], object],
) -> int:
    """Trains some runs of a sweep together, and returns the task's exit code.

    Args:
        folder: The sweep's folder.
        names: The runs to train.
        train: Takes the config of each workdir, and returns each run's result or error, as `train_together` does.
        write_results: Writes the sweep's table and plot. The last task to end calls it, since under a scheduler no
            other process is left to do so.
    """

    def write_results_if_last() -> None:
        with contextlib.suppress(OSError):  # two tasks may end at once, and write the same files
            if has_ended(folder):
                write_results()

    if hosts.on_first((folder / CANCEL).exists):
        raise Cancelled(f"Skipping {', '.join(names)}: the sweep was cancelled.")
    try:
        outcomes = train({folder / name: sweep.config_of(folder / name) for name in names})
    except Exception:
        if hosts.is_first():  # the others may be stuck, so it cannot wait for them
            write_results_if_last()
        raise
    hosts.on_first(write_results_if_last)

    exit_codes = set()
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, Exception):
            _log.warning(outcome if isinstance(outcome, Stopped) else f"{name} failed: {outcome}")
            exit_codes.add(exit_code_of(outcome))
    for code in (STOPPED, BAD_INPUT, CANCELLED):  # STOPPED is first, so that a launcher requeues the task
        if code in exit_codes:
            return code
    return 0


def has_ended(folder: Path) -> bool:
    """Returns whether every run of the sweep's last call has ended."""
    latest_first = reversed(sweep.latest_runs(folder))  # they start last, so one look usually tells
    return all(status_of(folder / name).has_ended for name in latest_first)
