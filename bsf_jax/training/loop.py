"""The training loop. Each batch is read once, and given to every run."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array
from ml_collections import ConfigDict

from bsf_jax.config import batch_settings
from bsf_jax.data.inputs import Inputs, open_inputs
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.errors import BsfError, Stopped
from bsf_jax.formats import files, paths
from bsf_jax.formats.normalization import Normalization, fit_normalization
from bsf_jax.mesh import check_memory, make_mesh
from bsf_jax.training.run import Result, Run
from bsf_jax.training.stopping import StopRequests

_log = logging.getLogger(__name__)
_STATISTICS_TOKENS = 16384
_MOST_SINKS = 0.05  # of all tokens

Outcome = Result | BsfError | Stopped


def train(config: ConfigDict, workdir: paths.PathLike) -> Result:
    """Trains and exports a dictionary. Called again, it resumes, or returns the result of a run that has finished."""
    (outcome,) = train_together({workdir: config})
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def train_together(configs: Mapping[paths.PathLike, ConfigDict]) -> list[Outcome]:
    """Trains runs on the same batches, as each would train alone. For each workdir: its result, or why it ended."""
    everyone = [Run(config, workdir) for workdir, config in configs.items()]
    _check_same_batches(everyone)
    with contextlib.ExitStack() as stack:
        for run in everyone:
            stack.push(run.resources)
        if runs := _each(everyone, Run.open):
            config, num_blocks = runs[0].config, np.gcd.reduce([run.config.model.num_blocks for run in runs])
            mesh = make_mesh(int(num_blocks), config.mesh.data, config.mesh.model)
            inputs = open_inputs(config, runs[0].workdir.earlier)
            if runs := _each(runs, lambda run: run.begin(inputs, mesh)):
                check_memory(mesh, sum(run.fit.trainer.sizes.floats for run in runs))
                _check_same_batches(runs)
                with StopRequests(mesh, [run.lease for run in runs]) as requests:
                    _fit(runs, inputs, requests)
    return [run.outcome for run in everyone if run.outcome]


def _fit(runs: list[Run], inputs: Inputs, requests: StopRequests) -> None:
    trainer, config = runs[0].fit.trainer, runs[0].config
    lengths, batch_size = inputs.training.chunk_lengths, config.train.batch_size
    order = Order(lengths, config.seed, batch_size, config.data.shuffle_tokens, config.data.read_tokens)
    if trainer.steps > order.steps_per_epoch:
        passes = trainer.steps / order.steps_per_epoch
        _log.info(f"The data has {inputs.training.tokens:,} tokens to train on, so the run makes {passes:.2f} passes.")
    held_out = inputs.held_out  # read first, so that a fault in it costs no training
    steps = range(min(run.fit.step for run in runs), trainer.steps)
    with contextlib.closing(batches(inputs.training, order, steps, trainer.batch_sharding)) as source:
        data: Iterator[Array] = source
        if fresh := [run for run in runs if run.fit.step == 0]:
            normalization, data = _statistics(data, config)
            _each(fresh, lambda run: run.fit.start(normalization))
        for step, batch in enumerate(data, start=steps.start + 1):
            for run, stop in zip(runs, requests.poll(), strict=True):
                if run.outcome:
                    continue
                with run.guard():
                    if run.fit.step < step:
                        run.fit.advance(batch, held_out)
                    if stop and run.fit.step < trainer.steps:
                        run.stop(stop)
            if all(run.outcome or run.fit.step == trainer.steps for run in runs):
                break
    _each(runs, lambda run: run.finish(inputs))


def _each(runs: Sequence[Run], action: Callable[[Run], None]) -> list[Run]:
    """Acts on the runs that have not ended, and returns those that still have not."""
    for run in runs:
        if not run.outcome:
            with run.guard():
                action(run)
    return [run for run in runs if not run.outcome]


def _check_same_batches(runs: Sequence[Run]) -> None:
    for run in runs[1:]:
        advice = "Runs that train together must read the same batches."
        files.refuse_changes(batch_settings(runs[0].config), batch_settings(run.config), advice)


def _statistics(data: Iterator[Array], config: ConfigDict) -> tuple[Normalization, Iterator[Array]]:
    """Takes them from the first batches, and hands those back to be trained on."""
    first = list(itertools.islice(data, -(-_STATISTICS_TOKENS // config.train.batch_size)))
    sample = np.concatenate([multihost_utils.process_allgather(batch, tiled=True) for batch in first])
    normalization = fit_normalization(sample, config.data.max_norm_ratio)
    with np.errstate(over="ignore"):
        kept = normalization.keeps(sample.astype(np.float32))
    masked = 1 - kept.mean()
    _log.info(
        f"Masking norms of 0 or over {normalization.max_norm:.4g}: {masked:.2%} of the first {len(sample):,} tokens."
    )
    if (sample.any(1) & ~kept).mean() > _MOST_SINKS:
        _log.warning(
            "That is more than attention sinks account for. If the data's files differ in scale, rescale them. "
            "To train on the larger norms as they are, raise data.max_norm_ratio."
        )
    return normalization, itertools.chain(first, data)
