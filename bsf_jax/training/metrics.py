"""Metrics as JSON Lines and for TensorBoard."""

import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from bsf_jax import left_out
from bsf_jax.formats import files, paths

_log = logging.getLogger(__name__)
Mirror = Callable[[Mapping[str, float]], None]
_LINES = "metrics.jsonl"
_UPLOAD_EVERY_SECONDS = 60


class MetricsLog:
    """Opening it at `step` drops what an interrupted run logged after that step, so that no step appears twice.

    Nothing can be appended in a bucket, so there the files grow in a temporary folder, and are uploaded whole.
    """

    def __init__(self, workdir: Path, step: int, mirror: Mirror | None):
        self._workdir = workdir
        self._mirror = mirror
        self._published_at = time.monotonic()
        self._resources = contextlib.ExitStack()
        is_remote = paths.is_remote(workdir)
        self._local = Path(self._resources.enter_context(tempfile.TemporaryDirectory())) if is_remote else workdir
        kept = _lines_until(workdir / _LINES, step)
        with files.replacing(self._local / _LINES) as partial:
            partial.write_bytes(b"".join(kept))
        for stale in paths.names_in(workdir / "tensorboard"):
            if stale.startswith("events.out.tfevents."):
                (workdir / "tensorboard" / stale).unlink()
        (self._local / "tensorboard").mkdir(exist_ok=True)
        self._names = _LINES, f"tensorboard/events.out.tfevents.{time.time_ns()}"
        self._lines, events = (
            self._resources.enter_context((self._local / name).open("ab", 0)) for name in self._names
        )
        self._events = RecordWriter(events)
        self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for line in kept:
            self._add_event(json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self.publish()

    def write(self, metrics: Mapping[str, float]) -> None:
        """Adds a line, which must have a step and a time."""
        try:
            self._lines.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")
            self._add_event(metrics)
        except OSError as error:
            raise OSError(f"Cannot write metrics to {self._local}: {error.strerror}.") from error
        if self._mirror:
            self._mirror(metrics)
        if time.monotonic() - self._published_at > _UPLOAD_EVERY_SECONDS:
            self.publish()

    def publish(self) -> None:
        """Uploads the files, if the workdir is in a bucket. A failure ends no run, since each upload holds it all."""
        if self._local != self._workdir:
            try:
                for name in self._names:
                    paths.upload(self._local / name, self._workdir / name)
            except OSError as error:
                _log.warning(f"The metrics in the bucket are behind, until an upload succeeds. {error}")
        self._published_at = time.monotonic()

    def _add_event(self, metrics: Mapping[str, float]) -> None:
        values = [
            Summary.Value(tag=name, simple_value=metrics[name]) for name in metrics if name not in ("step", "time")
        ]
        event = Event(wall_time=metrics["time"], step=metrics["step"], summary=Summary(value=values))
        self._events.write(event.SerializeToString())


def _lines_until(path: Path, step: int) -> list[bytes]:
    """Returns the whole lines up to a step. A kill may have cut the last one short, and a power cut garbled others."""
    try:
        lines = files.read_bytes(path).split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    kept = []
    with left_out.Counts() as omissions:
        for number, line in enumerate(lines, start=1):
            try:
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
            except ValueError:
                omissions.add("line", "garbled metrics", f"{path}, line {number}")
    return kept
