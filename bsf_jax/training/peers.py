"""The peers of a run: those of its sweep that have the same data. They must read it alike, since they are compared."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from bsf_jax.config import data_settings
from bsf_jax.jobs import sweep
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.defaults import default_reuse
from bsf_jax.training.run import Run

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel


def shared_earlier(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns `Workdir.earlier` of the first of these runs, or of their peers, that has begun.

    A run that starts late then gets the same sample and the same held-out tokens, whatever release began the sweep.
    """
    begun = (workdir for _, workdir in _with_peers(runs) if workdir.is_used)
    return next(begun, runs[0].workdir).earlier


def shared_reuse(runs: Sequence[Run], model: "LanguageModel") -> int:
    """Returns the reuse of the first of these runs, or of their peers, that has begun, or else their least default."""
    configs = []
    for config, workdir in _with_peers(runs):
        if workdir.is_used:
            return workdir.record["derived"].get("data.reuse", 1)  # the first release had no reuse
        configs.append(config)
    return min(default_reuse(config, model) for config in configs)


def _with_peers(runs: Sequence[Run]) -> Iterator[tuple[ConfigDict, Workdir]]:
    yield from ((run.config, run.workdir) for run in runs)
    first = runs[0]
    folder = first.folder.parent
    if (folder / sweep.MANIFEST).exists() and first.folder.name in (names := sweep.read_sweep(folder)):
        for peer in (folder / name for name in names):
            if peer.exists() and data_settings(config := sweep.config_of(peer)) == data_settings(first.config):
                yield config, Workdir(peer)
