"""One dictionary in training: its state, and what it writes to its workdir. `loop.py` says when."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

import jax
from ml_collections import ConfigDict

from bsf_jax.analysis import Dictionary
from bsf_jax.data.batch import Batch
from bsf_jax.data.inputs import Inputs
from bsf_jax.data.sources import Source
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError, Stopped
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.checkpoints import Checkpoints
from bsf_jax.training.evaluate import Evaluation, evaluate_state
from bsf_jax.training.export import Result, export, record_of
from bsf_jax.training.feed import Activations
from bsf_jax.training.progress import Progress, diverged
from bsf_jax.training.schedules import kind_at
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer
from bsf_jax.training.stopping import SaveTimer

_MAX_FRAME_ERROR = 1e-4

Outcome = Result | BsfError | Stopped


class Run:
    """One of the runs that train together. It can end while the others go on. Every host calls each method."""

    # `start.py` sets these, and then calls `begin`.
    workdir: Workdir
    lease: Lease
    inputs: Inputs
    reads: Source  # the activations that it is given
    writes: Source  # those that it should predict
    parent: Dictionary | None = None  # what a warm start begins from

    def __init__(self, config: ConfigDict, folder: PathLike, job_resources: contextlib.ExitStack):
        self.config = config
        self.folder = to_path(folder)
        self.resources = job_resources.enter_context(contextlib.ExitStack())  # closed when the run ends
        self.outcome: Outcome | None = None

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Ends only this run, on bad input or a request to stop. Every host meets those. Other errors end the job."""
        try:
            yield
        except (BsfError, Stopped) as error:
            self.outcome = error
            self.resources.__exit__(type(error), error, error.__traceback__)

    def begin(self, trainers: Mapping[str, Trainer], state: TrainState) -> None:
        """Gets ready for the step after that of `state`. There is a trainer for each kind that the run goes through."""
        saving = self.config.checkpoint
        self._trainers = trainers
        self.state = state
        self.step = int(state.step)
        trainer = self.trainer
        self.snapshot_steps = {trainer.steps >> halvings for halvings in range(1, saving.snapshots + 1)}
        self.save_timer = SaveTimer(trainer.mesh, saving.every_minutes)
        # Orbax lists the checkpoints once, so it starts after any that are damaged have been set aside.
        checkpoints = Checkpoints(self.workdir.checkpoints, saving.keep, self.workdir.id)
        self.checkpoints = self.resources.enter_context(checkpoints)
        self.progress = Progress(self.config, range(self.step, trainer.steps), self.workdir, self.lease, self.resources)
        self._saved_step = self.step
        self._checked_state: TrainState | None = None
        self._evaluation: Evaluation | None = None

    @property
    def trainer(self) -> Trainer:
        """The trainer of the current step."""
        return self._trainers[kind_at(self.config, self.step)]

    @property
    def is_at_end(self) -> bool:
        """Whether the last step is done."""
        return self.step == self.trainer.steps

    def batch_of(self, activations: Activations) -> Batch:
        """Takes the run's batch from a step's activations."""
        return Batch(activations[self.reads], None if self.writes is self.reads else activations[self.writes])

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
        if self.inputs.held_out is not None:
            self.check_finite()
            self._evaluation = evaluate_state(self.trainer, self.state, self.inputs.held_out)
            self.progress.write(self.step, self._evaluation.metrics)

    def write_snapshot(self) -> None:
        """Exports the dictionary as it is now."""
        self.check_finite()
        record = record_of(self.trainer, self.state, self.workdir)
        hosts.on_first(lambda: write_dictionary(self.workdir.snapshots / str(self.step), record))

    def save(self) -> None:
        """Starts a checkpoint of this step, unless there is one."""
        if self.step == self._saved_step:
            return
        self.check_finite()
        self.lease.check_held()
        self.progress.save(self.step)  # first, so that no checkpoint is ahead of the metrics
        self.checkpoints.save(self.step, self.state)
        self._saved_step = self.step
        self.save_timer.restart()

    def save_and_raise(self, stop: type[Stopped]) -> NoReturn:
        """Ends the run early, with a checkpoint."""
        self.save()
        raise stop(f"{self.folder} was {stop.state} at step {self.step:,}, and saved. The same command resumes it.")

    def export(self) -> Result:
        """Exports the dictionary, once the last checkpoint is safe."""
        self.checkpoints.wait()
        if self.inputs.held_out is not None and not self._evaluation:  # the run resumed after its last step
            self._evaluation = evaluate_state(self.trainer, self.state, self.inputs.held_out)
        return export(self.trainer, self.state, self.inputs, self._evaluation, self.workdir, self.progress.masked_share)

    def end(self, result: Result) -> None:
        """Ends the run with its result, and gives up its workdir."""
        self.outcome = result
        self.resources.close()


def going_on(runs: Iterable[Run]) -> list[Run]:
    """Returns the runs that have not ended."""
    return [run for run in runs if not run.outcome]
