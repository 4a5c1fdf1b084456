"""The peers of a run: those of its sweep that have the same data. They must read it alike, since they are compared."""

from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import data_settings
from bsf_jax.jobs import sweep
from bsf_jax.jobs.workdir import Workdir


def shared_earlier(runs: Sequence[tuple[ConfigDict, Workdir]]) -> dict[str, Any]:
    """Returns `Workdir.earlier` of the first of these runs, or of their peers, that has begun.

    A run that starts late then gets the same sample and the same held-out tokens, whatever release began the sweep.
    """
    begun = (workdir for _, workdir in with_peers(runs) if workdir.is_used)
    return next(begun, runs[0][1]).earlier


def with_peers(runs: Sequence[tuple[ConfigDict, Workdir]]) -> Iterator[tuple[ConfigDict, Workdir]]:
    """Yields some runs that train together, and then their peers."""
    yield from runs
    config, workdir = runs[0]
    folder = workdir.folder.parent
    if (folder / sweep.MANIFEST).exists() and workdir.folder.name in (names := sweep.read_sweep(folder)):
        for run in (folder / name for name in names):
            if run.exists() and data_settings(other := sweep.config_of(run)) == data_settings(config):
                yield other, Workdir(run)
