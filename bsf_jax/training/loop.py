"""The training loop."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array

from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.formats.normalization import fit_normalization
from bsf_jax.training.checkpoints import Checkpoints
from bsf_jax.training.evaluate import Evaluation, evaluate
from bsf_jax.training.inputs import Inputs
from bsf_jax.training.metrics import MetricsLog
from bsf_jax.training.progress import Progress, diverged
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer
from bsf_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)
_STATISTICS_TOKENS = 16384
_MAX_FRAME_ERROR = 1e-4


def fit(trainer: Trainer, inputs: Inputs, order: Order, workdir: Workdir) -> tuple[TrainState, Evaluation | None]:
    """Runs from the newest checkpoint, or from the start, to the last step."""
    config, evaluation = trainer.config, None
    held_out = inputs.held_out  # read first, so that a fault in it costs no training
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints(workdir.checkpoints, config.checkpoint.keep))
        state = checkpoints.restore(trainer.abstract_state())
        steps = range(0 if state is None else int(state.step), trainer.steps)
        data = stack.enter_context(
            contextlib.closing(iter(batches(inputs.training, order, steps, trainer.batch_sharding)))
        )
        if state is None:
            state, data = start(trainer, data)
        else:
            _log.info(f"Resuming from step {steps.start:,}.")
        log = stack.enter_context(MetricsLog(workdir.folder, steps.start))
        progress = stack.enter_context(Progress(log, config, steps))

        for step, batch in enumerate(data, start=steps.start + 1):
            state, sums = trainer.step(state, batch)
            progress.add(step, sums)
            if trainer.may_revive(step) and sums.dead_share > 0:
                state = trainer.revive(state, batch)
            is_last = step == trainer.steps
            if held_out and (is_last or step % config.eval.every_steps == 0):
                _check_sound(trainer, state, progress)
                evaluation = evaluate(trainer, state, held_out.activations)
                progress.write(step, evaluation.metrics)
            if is_last or step % config.checkpoint.every_steps == 0:
                _check_sound(trainer, state, progress)
                checkpoints.save(step, state)
    if held_out and not steps:
        evaluation = evaluate(trainer, state, held_out.activations)
    return state, evaluation


def start(trainer: Trainer, data: Iterator[Array]) -> tuple[TrainState, Iterator[Array]]:
    """Builds the first state from the first batches, and hands them back to be trained on."""
    first = list(itertools.islice(data, -(-_STATISTICS_TOKENS // trainer.config.train.batch_size)))
    sample = np.concatenate([multihost_utils.process_allgather(batch, tiled=True) for batch in first])
    normalization = fit_normalization(sample, trainer.config.data.max_norm_ratio)
    with np.errstate(over="ignore"):
        masked = 1 - normalization.keeps(sample.astype(np.float32)).mean()
    _log.info(
        f"Masking norms of 0 or over {normalization.max_norm:.4g}: {masked:.2%} of the first {len(sample):,} tokens."
    )
    return trainer.initial_state(normalization), itertools.chain(first, data)


def _check_sound(trainer: Trainer, state: TrainState, progress: Progress) -> None:
    progress.catch_up()
    is_finite, frame_error = trainer.health(state)
    if not is_finite:
        raise diverged(int(state.step), "the weights or their gradients hold NaN or inf")
    if frame_error > _MAX_FRAME_ERROR:
        raise diverged(int(state.step), f"the frames are {frame_error:.1e} from orthonormal")
