"""The training loop. Each batch is read once, and given to every run that trains on it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import checked
from bsf_jax.data.batch import Batch
from bsf_jax.formats.paths import PathLike
from bsf_jax.training.export import Result
from bsf_jax.training.feed import Feed
from bsf_jax.training.run import Outcome, Run, going_on
from bsf_jax.training.start import start_runs
from bsf_jax.training.stopping import StopRequests


def train(config: ConfigDict, workdir: PathLike) -> Result:
    """Trains a dictionary and exports it. Called again, it resumes, or returns the result of a run that has finished.

    Args:
        config: From `bsf_jax.config.load_config`.
        workdir: The folder, or gs:// URL, for the checkpoints, the metrics and the export.

    Returns:
        Where the dictionary is, its final metrics, and the top tokens of a few blocks.

    Raises:
        BsfError: The config or the data cannot be used, or training diverged.
        Stopped: A signal or `bsf cancel` ended the run, after it had saved a checkpoint.

    Example:
        >>> import tempfile
        >>> from bsf_jax.config import load_config
        >>> sizes = {"model.num_blocks": 32, "model.k": 2, "train.tokens": 4096, "eval.tokens": 256}
        >>> config = load_config("base", {"data.path": "synthetic:subspaces:factors=8:width=32"} | sizes)
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     train(config, workdir).metrics["eval_fvu"] < 1
        True
    """
    (outcome,) = train_together({workdir: config})
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def train_together(configs: Mapping[Any, ConfigDict]) -> list[Outcome]:
    """Trains several runs on the same batches. Each ends just as it would alone, and may fail while the others go on.

    Args:
        configs: Each run's config, by its workdir. They must agree on the data, the seed, the batches and the mesh.
            Runs that stream may differ in their layer and site. One pass of the model then feeds them all.

    Returns:
        For each workdir in order, its `Result`, or the error that ended it.
    """
    with contextlib.ExitStack() as resources:
        runs = [Run(checked(config), workdir, resources) for workdir, config in configs.items()]
        if feed := start_runs(runs, resources):
            _train(going_on(runs), feed)
    return [run.outcome for run in runs if run.outcome]


def _train(runs: Sequence[Run], feed: Feed) -> None:
    """Takes every run to its end, and exports it."""
    with StopRequests(feed.mesh, {run.folder: run.lease for run in runs}) as stop_requests:
        for step, activations in feed.steps(first_step=1 + min(run.step for run in runs)):
            stops = stop_requests.poll()
            for run in going_on(runs):
                with run.failing_alone():
                    if run.step < step:  # a resumed run may be ahead of the others
                        _advance(run, run.batch_of(activations))
                    if (stop := stops[run.folder]) and not run.is_at_end:
                        run.save_and_raise(stop)
            if all(run.is_at_end for run in going_on(runs)):
                break
        for run in going_on(runs):
            with run.failing_alone():
                run.end(run.export())


def _advance(run: Run, batch: Batch) -> None:
    """Takes one step, and then does whatever is due."""
    run.step += 1
    trainer = run.trainer
    config = trainer.config
    run.state, sums = trainer.step(run.state, batch, trainer.observes(run.step))
    run.progress.add(run.step, sums)

    for callback in trainer.callbacks:  # resampling, or a review of adaptive blocks
        if callback.is_due(run.step, sums):
            run.check_finite()  # replacing a block could hide a NaN
            run.state, counts = callback.apply(run.state, batch, run.step)
            run.progress.write(run.step, counts)
    if run.is_at_end or run.step % config.eval.every_steps == 0:
        run.evaluate()
    if run.step in run.snapshot_steps:
        run.write_snapshot()
    if run.save_timer.is_due(run.step) or run.is_at_end or run.step % config.checkpoint.every_steps == 0:
        run.save()
    run.lease.check_held()  # another job may have taken the workdir
    run.checkpoints.raise_if_failed()
