"""Metrics as JSON Lines and for TensorBoard."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from tensorboard.summary import Writer

from bsf_jax import left_out
from bsf_jax.formats import files, paths

_log = logging.getLogger(__name__)
SendMetrics = Callable[[Mapping[str, float]], None]
_LINES = "metrics.jsonl"
_TENSORBOARD = "tensorboard"
_UPLOAD_EVERY_SECONDS = 60


class MetricsLog:
    """Writes a run's metrics. `send_to_wandb` gets each line too.

    Opening it at `step` drops what an interrupted run logged after that step, so that no step appears twice.
    Nothing can be appended in a bucket, so there the files grow in a temporary folder, and are uploaded whole.
    """

    def __init__(self, workdir: Path, step: int, send_to_wandb: SendMetrics | None):
        self._workdir = workdir
        self._send_to_wandb = send_to_wandb
        self._published_at = time.monotonic()
        self._resources = contextlib.ExitStack()
        self._local = workdir
        if paths.is_remote(workdir):
            self._local = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))

        earlier = _lines_until(workdir / _LINES, step)
        with files.replacing(self._local / _LINES) as partial:
            partial.write_bytes(b"".join(earlier))
        self._lines = self._resources.enter_context((self._local / _LINES).open("ab", buffering=0))

        for stale in paths.names_in(workdir / _TENSORBOARD):
            if stale.startswith("events.out.tfevents."):
                (workdir / _TENSORBOARD / stale).unlink()
        self._tensorboard = Writer(str(self._local / _TENSORBOARD))
        for line in earlier:
            self._add_to_tensorboard(json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            with contextlib.suppress(OSError):  # `write` has raised it already
                self._tensorboard.close()
            self.publish()

    def write(self, metrics: Mapping[str, float]) -> None:
        """Adds a line, which must have a step and a time."""
        try:
            self._lines.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")
            self._add_to_tensorboard(metrics)
            self._tensorboard.flush()
        except OSError as error:
            raise OSError(f"Cannot write metrics to {self._local}: {error.strerror}.") from error
        if self._send_to_wandb:
            self._send_to_wandb(metrics)
        if time.monotonic() - self._published_at > _UPLOAD_EVERY_SECONDS:
            self.publish()

    def publish(self) -> None:
        """Makes the lines so far outlive this machine. A failure ends no run, since the next call stores them all."""
        try:
            if self._local == self._workdir:
                os.fsync(self._lines.fileno())  # a mounted bucket uploads an open file only then
            else:
                for path in paths.files_under(self._local):
                    paths.upload(path, self._workdir / path.relative_to(self._local))
        except OSError as error:
            where = "bucket" if paths.is_remote(self._workdir) else "workdir"
            _log.warning(f"The metrics in the {where} are behind, until a write succeeds. {error}")
        self._published_at = time.monotonic()

    def _add_to_tensorboard(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name not in ("step", "time"):
                self._tensorboard.add_scalar(name, value, metrics["step"], wall_time=metrics["time"])


def _lines_until(path: Path, step: int) -> list[bytes]:
    """Returns the whole lines up to a step. A kill may have cut the last one short, and a power cut garbled others."""
    try:
        lines = files.read_bytes(path).split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    earlier = []
    with left_out.Counts() as omissions:
        for number, line in enumerate(lines, start=1):
            try:
                if json.loads(line)["step"] <= step:
                    earlier.append(line + b"\n")
            except ValueError:
                omissions.add("line", "garbled metrics", f"{path}, line {number}")
    return earlier
