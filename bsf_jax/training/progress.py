"""Follows a run: sums the steps' statistics, stops on a loss that is not finite, and reports."""

import collections
import functools
import math
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from bsf_jax.errors import BsfError
from bsf_jax.jobs.lease import Lease
from bsf_jax.training.masking import MaskedCount
from bsf_jax.training.metrics import MetricsLog
from bsf_jax.training.step import StepSums

STEPS_IN_FLIGHT = 2  # the host looks this far back, so that the devices never wait for it


def diverged(step: int, symptom: str) -> BsfError:
    return BsfError(
        f"Training diverged at step {step}: {symptom}. Nothing was saved from it. Try a lower train.learning_rate."
    )


class Progress:
    def __init__(
        self, name: str, log: MetricsLog | None, lease: Lease, config: ConfigDict, steps: range, masked: MaskedCount
    ):
        self._masked = masked
        self._log, self._lease, self._config, self._last_step = log, lease, config, steps.stop
        lease.report(step=steps.start, steps=steps.stop)
        self._pending: collections.deque[tuple[int, StepSums]] = collections.deque()
        self._unlogged: list[StepSums] = []
        self._logged_at = time.perf_counter()
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=100)
        self._bar: Any = None
        self._open_bar = functools.partial(
            tqdm,
            desc=f"Training {name}",
            initial=steps.start * config.train.batch_size,
            total=steps.stop * config.train.batch_size,
            unit="tok",
            unit_scale=True,
            smoothing=0.01,  # a stream delivers its batches in bursts
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def add(self, step: int, sums: StepSums) -> None:
        """`step` counts the steps that are done, this one included."""
        if self._bar is None:  # not before, or start-up's messages would be written over it
            self._bar = self._open_bar()
        self._pending.append((step, sums))
        self.catch_up(STEPS_IN_FLIGHT)

    def catch_up(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            self._take(*jax.device_get(self._pending.popleft()))

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._log:
            self._log.write(
                {"step": step, "tokens": step * self._config.train.batch_size, **metrics, "time": time.time()}
            )

    def _take(self, step: int, sums: StepSums) -> None:
        if not math.isfinite(sums.error):
            raise diverged(step, f"the loss is {sums.error}")
        self._unlogged.append(sums)
        self._masked.add(int(sums.kept), self._config.train.batch_size)
        if step % self._config.log.every_steps == 0 or step == self._last_step:
            self._report(step)
        self._bar.update(self._config.train.batch_size)
        self._lease.report(step=step)

    def _report(self, step: int) -> None:
        total = StepSums(*(sum(map(float, values)) for values in zip(*self._unlogged, strict=True)))
        tokens, now = len(self._unlogged) * self._config.train.batch_size, time.perf_counter()
        metrics = {
            "fvu": total.error / total.variance if total.variance else 0.0,
            "dead": float(self._unlogged[-1].dead_share),
            "active_blocks": total.active / max(1, total.kept),
            "masked": 1 - total.kept / tokens,
            "learning_rate": float(self._unlogged[-1].learning_rate),
            "tokens_per_second": tokens / (now - self._logged_at),
        }
        self.write(step, metrics)
        # Over many lines, since a stream delivers its batches in bursts.
        self._recent.append((step, now))
        if (first := self._recent[0])[0] < step:
            seconds_per_step = (now - first[1]) / (step - first[0])
            speed, left = self._config.train.batch_size / seconds_per_step, self._last_step - step
            self._lease.report(tokens_per_second=speed, seconds_left=left * seconds_per_step)
        self._lease.report(fvu=metrics["fvu"])
        self._bar.set_postfix_str(f"FVU {metrics['fvu']:.4f}, dead {metrics['dead']:.1%}", refresh=False)
        self._unlogged, self._logged_at = [], now
