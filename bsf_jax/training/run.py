"""One dictionary in training: its state, and what it writes to its workdir. `loop.py` says when."""

import contextlib
from typing import NoReturn

import jax

from bsf_jax.data.held_out import HeldOut
from bsf_jax.data.inputs import Inputs
from bsf_jax.devices import hosts
from bsf_jax.errors import Stopped
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.checkpoints import Checkpoints
from bsf_jax.training.evaluate import Evaluation, evaluate_state
from bsf_jax.training.export import Result, export, record_of
from bsf_jax.training.progress import Progress, diverged
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer
from bsf_jax.training.stopping import SaveTimer

_MAX_FRAME_ERROR = 1e-4


class Run:
    """A run that is ready for its next step. Every host calls each method. `resources` closes what it opens."""

    def __init__(
        self,
        trainer: Trainer,
        state: TrainState,
        inputs: Inputs,
        held_out: HeldOut | None,
        workdir: Workdir,
        lease: Lease,
        resources: contextlib.ExitStack,
    ):
        saving = trainer.config.checkpoint
        self.trainer = trainer
        self.state = state
        self.step = int(state.step)
        self.lease = lease
        self.snapshot_steps = {trainer.steps >> halvings for halvings in range(1, saving.snapshots + 1)}
        self.save_timer = SaveTimer(trainer.mesh, saving.every_minutes)
        # Orbax lists the checkpoints once, so it starts after any that are damaged have been set aside.
        self._checkpoints = resources.enter_context(Checkpoints(workdir.checkpoints, saving.keep, workdir.id))
        self.progress = Progress(trainer.config, range(self.step, trainer.steps), workdir, lease, resources)
        self._inputs = inputs
        self._held_out = held_out
        self._workdir = workdir
        self._saved_step = self.step
        self._checked_state: TrainState | None = None
        self._evaluation: Evaluation | None = None

    @property
    def is_at_end(self) -> bool:
        """Whether the last step is done."""
        return self.step == self.trainer.steps

    def check_finite(self) -> None:
        """Ends the run if its state holds NaN or inf, or if its frames are not orthonormal."""
        if self._checked_state is self.state:
            return
        self.progress.catch_up()
        is_finite, frame_error = jax.device_get(self.trainer.inspect(self.state))
        if not is_finite:
            raise diverged(self.step, "the weights or their gradients hold NaN or inf")
        if frame_error > _MAX_FRAME_ERROR:
            raise diverged(self.step, f"the frames are {frame_error:.1e} from orthonormal")
        self._checked_state = self.state

    def evaluate(self) -> None:
        """Scores the dictionary on the held-out tokens, if there are any, and logs the result."""
        if self._held_out:
            self.check_finite()
            self._evaluation = evaluate_state(self.trainer, self.state, self._held_out.activations)
            self.progress.write(self.step, self._evaluation.metrics)

    def write_snapshot(self) -> None:
        """Exports the dictionary as it is now."""
        self.check_finite()
        record = record_of(self.trainer, self.state, self._workdir)
        hosts.on_first(lambda: write_dictionary(self._workdir.snapshots / str(self.step), record))

    def save(self) -> None:
        """Starts a checkpoint of this step, unless there is one."""
        if self.step == self._saved_step:
            return
        self.check_finite()
        self.lease.check_held()
        self.progress.save(self.step)  # first, so that no checkpoint is ahead of the metrics
        self._checkpoints.save(self.step, self.state)
        self._saved_step = self.step
        self.save_timer.restart()

    def save_and_raise(self, stop: type[Stopped]) -> NoReturn:
        """Ends the run early, with a checkpoint."""
        self.save()
        folder = self._workdir.folder
        raise stop(f"{folder} was {stop.state} at step {self.step:,}, and saved. The same command resumes it.")

    def raise_background_errors(self) -> None:
        """Ends the run if another job has taken its workdir, or if a checkpoint could not be written."""
        self.lease.check_held()
        self._checkpoints.raise_if_failed()

    def finish(self) -> Result:
        """Exports the dictionary, once the last checkpoint is safe."""
        self._checkpoints.wait()
        if self._held_out and not self._evaluation:  # the run resumed after its last step
            self._evaluation = evaluate_state(self.trainer, self.state, self._held_out.activations)
        masked = self.progress.masked.share
        return export(self.trainer, self.state, self._inputs, self._evaluation, self._workdir, masked)
