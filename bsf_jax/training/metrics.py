"""Metrics as JSON Lines and for TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from tensorboard.summary import Writer

from bsf_jax.formats import files


class MetricsLog:
    """Opening it at `step` drops what an interrupted run logged after that step, so that no step appears twice."""

    def __init__(self, workdir: Path, step: int):
        path, events = workdir / "metrics.jsonl", workdir / "tensorboard"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        with files.replacing(path) as partial:
            partial.write_text("".join(kept))
        for stale in events.glob("events.out.tfevents.*"):
            stale.unlink()
        self._lines, self._events = path.open("a"), Writer(str(events))
        for line in kept:
            self._add_events(json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._events.close()

    def write(self, metrics: Mapping[str, float]) -> None:
        print(json.dumps(metrics, allow_nan=False), file=self._lines, flush=True)
        self._add_events(metrics)

    def _add_events(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name not in ("step", "time"):
                self._events.add_scalar(name, value, metrics["step"], wall_time=metrics["time"])
