"""One dictionary in training: its state, and all that happens to it at a step."""

import contextlib
import logging

import jax
from jaxtyping import Array

from bsf_jax import hosts
from bsf_jax.data.held_out import HeldOut
from bsf_jax.formats.normalization import Normalization
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.adaptive.review import Reviewer
from bsf_jax.training.checkpoints import Checkpoints, restore
from bsf_jax.training.evaluate import Evaluation, evaluate
from bsf_jax.training.export import snapshot
from bsf_jax.training.masking import MaskedCount
from bsf_jax.training.metrics import MetricsLog
from bsf_jax.training.progress import Progress, diverged
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer
from bsf_jax.training.stopping import SaveTimer
from bsf_jax.training.wandb import open_mirror

_log = logging.getLogger(__name__)
_MAX_FRAME_ERROR = 1e-4


class Fit:
    """Opens at the newest checkpoint. With none, `step` is 0, and `start` gives it a state."""

    def __init__(self, trainer: Trainer, workdir: Workdir, lease: Lease, stack: contextlib.ExitStack):
        self.trainer = trainer
        self._workdir = workdir
        self._lease = lease
        config = trainer.config
        self._reviewer = Reviewer(trainer) if config.model.adaptive else None
        self.step = 0
        self.evaluation: Evaluation | None = None
        if (restored := restore(workdir.checkpoints, trainer.abstract_state())) is not None:
            self.state = restored
            self.step = int(restored.step)
            _log.info(f"Resuming {workdir.folder} from step {self.step:,}.")
        # Orbax lists the checkpoints once, so it starts after any that are damaged have been set aside.
        self._checkpoints = stack.enter_context(Checkpoints(workdir.checkpoints, config.checkpoint.keep, workdir.id))
        self._timer = SaveTimer(trainer.mesh, config.checkpoint.every_minutes)
        self._saved_step = self.step
        self._sound_state: TrainState | None = None
        self._metrics: MetricsLog | None = None

        def open_log() -> None:
            mirror = open_mirror(config, workdir, stack)
            self._metrics = stack.enter_context(MetricsLog(workdir.folder, self.step, mirror))

        hosts.on_first(open_log)
        steps = range(self.step, trainer.steps)
        self.masked = MaskedCount(workdir.folder, self.step)
        progress = Progress(workdir.folder.name, self._metrics, lease, config, steps, self.masked)
        self._progress = stack.enter_context(progress)

    def start(self, normalization: Normalization) -> None:
        """Gives a new run its first state."""
        self.state = self.trainer.initial_state(normalization)

    def advance(self, batch: Array, held_out: HeldOut | None) -> None:
        """Takes one step, then does whatever is due: a review, revival, evaluation, a snapshot, a checkpoint."""
        trainer = self.trainer
        config = trainer.config
        self.step += 1
        self.state, sums = trainer.step(self.state, batch, bool(self._reviewer and self._reviewer.watches(self.step)))
        self._progress.add(self.step, sums)
        if self._reviewer and self._reviewer.is_due(self.step):
            self._check_sound()
            self.state, changes = self._reviewer.review(self.state, batch, self.step)
            self._progress.write(self.step, changes)
        if trainer.may_revive(self.step) and float(sums.dead_share) > 0:
            self.state = trainer.revive(self.state, batch)
        is_last = self.step == trainer.steps
        if held_out and (is_last or self.step % config.eval.every_steps == 0):
            self._check_sound()
            self.evaluation = evaluate(trainer, self.state, held_out.activations)
            self._progress.write(self.step, self.evaluation.metrics)
        if self.step in (trainer.steps >> halvings for halvings in range(1, config.checkpoint.snapshots + 1)):
            self._check_sound()
            snapshot(trainer, self.state, self._workdir)
        if self._timer.is_due(self.step) or is_last or self.step % config.checkpoint.every_steps == 0:
            self.save()
        self._lease.check_held()
        self._checkpoints.raise_if_failed()

    def save(self) -> None:
        """Starts a checkpoint of this step, unless there is one."""
        if self.step > self._saved_step:
            self._check_sound()
            self._lease.check_held()
            if self._metrics:
                self._metrics.publish()  # first, so that no checkpoint is ahead of the metrics
                self.masked.save(self.step)
            self._checkpoints.save(self.step, self.state)
            self._saved_step = self.step
            self._timer.restart()

    def conclude(self, held_out: HeldOut | None) -> Evaluation | None:
        """The final evaluation, once the last checkpoint is safe."""
        self._checkpoints.wait()
        return self.evaluation or (evaluate(self.trainer, self.state, held_out.activations) if held_out else None)

    def _check_sound(self) -> None:
        if self._sound_state is self.state:
            return
        self._progress.catch_up()
        is_finite, frame_error = jax.device_get(self.trainer.health(self.state))
        if not is_finite:
            raise diverged(self.step, "the weights or their gradients hold NaN or inf")
        if frame_error > _MAX_FRAME_ERROR:
            raise diverged(self.step, f"the frames are {frame_error:.1e} from orthonormal")
        self._sound_state = self.state
