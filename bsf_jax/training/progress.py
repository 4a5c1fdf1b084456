"""Follows a run: sums the steps' statistics, stops on a loss that is not finite, and reports."""

import collections
import contextlib
import functools
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.workdir import MASKED_COUNTS, Workdir
from bsf_jax.training.metrics import MetricsLog
from bsf_jax.training.state import StepSums
from bsf_jax.training.wandb import open_wandb

STEPS_IN_FLIGHT = 2  # the host reads a step's results this many steps later, so that the devices never wait for it
_STEPS_REMEMBERED = 1000  # with their counts of masked tokens. No run keeps so many checkpoints.


def diverged(step: int, symptom: str) -> BsfError:
    """Returns the error for a run whose numbers have blown up."""
    return BsfError(
        f"Training diverged at step {step}: {symptom}. Nothing was saved from it. Try a lower train.learning_rate."
    )


class Progress:
    """Reports to the metrics' files, the progress bar and `bsf status`. `steps` are those still to take, from 0."""

    def __init__(
        self, config: ConfigDict, steps: range, workdir: Workdir, lease: Lease, resources: contextlib.ExitStack
    ):
        self._batch_size = config.train.batch_size
        self._log_every = config.log.every_steps
        self._steps = steps
        self._name = workdir.folder.name
        self._lease = lease
        self._resources = resources
        self._pending: collections.deque[tuple[int, StepSums]] = collections.deque()
        self._unlogged: list[StepSums] = []
        self._logged_at = time.perf_counter()
        self._recent_times: collections.deque[tuple[int, float]] = collections.deque(maxlen=100)
        self._log: MetricsLog | None = None  # only the first host has one

        # The counts of masked tokens and of all tokens are saved with each checkpoint. Version 0.1 saved none.
        self._counts_path = workdir.folder / MASKED_COUNTS
        self._saved_counts = files.read_json(self._counts_path) if steps.start and self._counts_path.exists() else {}
        self._masked, self._tokens = self._saved_counts.get(str(steps.start), (0, 0))

        def open_log() -> None:
            send_to_wandb = open_wandb(config, workdir, resources)
            self._log = resources.enter_context(MetricsLog(workdir.folder, steps.start, send_to_wandb))

        hosts.on_first(open_log)
        lease.report(step=steps.start, steps=steps.stop)

    @property
    def masked_share(self) -> float:
        """The share of the training tokens that the mask left out, over all of the run's starts."""
        return self._masked / max(1, self._tokens)

    def add(self, step: int, sums: StepSums) -> None:
        """Takes a step's results, without waiting for them. `step` is counted from 1."""
        self._pending.append((step, sums))
        self.catch_up(STEPS_IN_FLIGHT)

    def catch_up(self, leaving: int = 0) -> None:
        """Waits for the results of all but the last `leaving` steps, and reports them."""
        while len(self._pending) > leaving:
            self._take(*jax.device_get(self._pending.popleft()))

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Logs a line of metrics, unless there are none."""
        if self._log and metrics:
            self._log.write({"step": step, "tokens": step * self._batch_size, **metrics, "time": time.time()})

    def save(self, step: int) -> None:
        """Stores what a run that resumes from this step will need."""
        if self._log:
            self._log.publish()
            self._saved_counts[str(step)] = self._masked, self._tokens
            files.write_json(self._counts_path, dict(list(self._saved_counts.items())[-_STEPS_REMEMBERED:]))

    @functools.cached_property
    def _bar(self) -> tqdm:
        """It opens after the first step. An earlier bar would have the messages of start-up written over it."""
        bar = tqdm(
            desc=f"Training {self._name}",
            initial=self._steps.start * self._batch_size,
            total=self._steps.stop * self._batch_size,
            unit="tok",
            unit_scale=True,
            smoothing=0.01,  # a stream delivers its batches in bursts
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        return self._resources.enter_context(bar)

    def _take(self, step: int, sums: StepSums) -> None:
        if not math.isfinite(sums.error):
            raise diverged(step, f"the loss is {sums.error}")
        self._unlogged.append(sums)
        self._masked += self._batch_size - int(sums.tokens)
        self._tokens += self._batch_size
        if step % self._log_every == 0 or step == self._steps.stop:
            self._log_line(step)
        self._bar.update(self._batch_size)
        self._lease.report(step=step)

    def _log_line(self, step: int) -> None:
        total = StepSums(*(sum(map(float, values)) for values in zip(*self._unlogged, strict=True)))
        latest = self._unlogged[-1]
        tokens = len(self._unlogged) * self._batch_size
        now = time.perf_counter()
        metrics = {
            "fvu": total.error / total.variance if total.variance else 0.0,
            "dead": float(latest.dead_share),
            "active_blocks": total.active / max(1, total.tokens),
            "masked": 1 - total.tokens / tokens,
            "learning_rate": float(latest.learning_rate),
            "tokens_per_second": tokens / (now - self._logged_at),
        }
        self.write(step, metrics)
        self._report_speed(step, now)
        self._lease.report(fvu=metrics["fvu"])
        self._bar.set_postfix_str(f"FVU {metrics['fvu']:.4f}, dead {metrics['dead']:.1%}", refresh=False)
        self._unlogged = []
        self._logged_at = now

    def _report_speed(self, step: int, now: float) -> None:
        """Tells `bsf status` the speed over many lines, since a stream delivers its batches in bursts."""
        self._recent_times.append((step, now))
        earlier_step, earlier_time = self._recent_times[0]
        if earlier_step < step:
            seconds_per_step = (now - earlier_time) / (step - earlier_step)
            seconds_left = (self._steps.stop - step) * seconds_per_step
            self._lease.report(tokens_per_second=self._batch_size / seconds_per_step, seconds_left=seconds_left)
