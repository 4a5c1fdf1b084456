"""Shapes, data and timing for every benchmark."""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from bsf_jax.analysis import load_dictionary
from bsf_jax.config import FIELDS, default_config, load_config
from bsf_jax.data.held_out import hold_out, read_held_out
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import open_source
from bsf_jax.devices.mesh import BY_TOKEN, make_mesh
from bsf_jax.formats.normalization import fit_normalization
from bsf_jax.training import train
from bsf_jax.training.defaults import shuffle_tokens


class Shape(NamedTuple):
    B: int
    d: int
    G: int
    b: int
    k: int

    def __str__(self):
        return " ".join(f"{name}={value}" for name, value in self._asdict().items())

    @classmethod
    def parse(cls, text):
        return cls(*map(int, text.split(",")))

    def settings(self):
        return {"train.batch_size": self.B, "model.num_blocks": self.G, "model.block_size": self.b, "model.k": self.k}

    def config(self, config="base", **overrides):
        return load_config(config, self.settings() | overrides)


HEADLINE = Shape(4096, 768, 4096, 4, 16)
LARGE = Shape(4096, 5120, 32768, 4, 32)
GROWTH = {"train.growth_share": 0.4}  # the figures for time to quality and for planted data are measured with it


class Prepared:
    """What `bsf train` would train and evaluate on, normalised and masked in the same way, for a peer to use."""

    def __init__(self, path):
        self.source = open_source([path])
        self.training, self._evaluation = hold_out(self.source, FIELDS["eval.tokens"].default)
        self.normalization = fit_normalization(next(self._raw(16384, 1)), FIELDS["data.max_norm_ratio"].default)

    def batches(self, size, count):
        return map(self._clean, self._raw(size, count))

    def held_out(self):
        return self._clean(read_held_out(self._evaluation, FIELDS["eval.tokens"].default))

    def _raw(self, size, count):
        buffer_tokens = shuffle_tokens(default_config(), self.source.width, reuse=1)
        order = Order(self.training.chunk_lengths, 0, size, buffer_tokens)
        sharding = NamedSharding(make_mesh(1, 1, 1), BY_TOKEN)
        with contextlib.closing(
            iter(batches([self.source], self.training.chunks, order, range(count), sharding))
        ) as stream:
            yield from (np.asarray(batch) for (batch,) in stream)

    def _clean(self, rows):
        rows = rows.astype(np.float32)
        return self.normalization.apply(rows[self.normalization.keeps(rows)])


def sample_batches(path, shape, count=4):
    """Real activations, mapped at random to the width if theirs differs. With no path, noise with a steep spectrum."""
    rng = np.random.default_rng(0)
    if path:
        x = next(Prepared(path).batches(2 * count * shape.B, 1))[: count * shape.B]
    else:
        x = rng.standard_normal((count * shape.B, 512), np.float32) / np.arange(1, 513, dtype=np.float32) ** 0.5
    if x.shape[1] != shape.d:
        x = x @ rng.standard_normal((x.shape[1], shape.d), np.float32)
    return np.split(x / x.std(), count)


def trained(settings, config="base"):
    with tempfile.TemporaryDirectory() as workdir:
        train(load_config(config, {"checkpoint.every_steps": 10**6} | GROWTH | settings), workdir)
        return load_dictionary(workdir)


def run_bsf(*arguments):
    """What the command prints, and its peak memory."""
    command = [sys.executable, Path(__file__).with_name("memory.py"), sys.executable, "-m", "bsf_jax", *arguments]
    printed, _, peak = subprocess.check_output(list(map(str, command)), text=True).rstrip().rpartition("\n")
    return f"{printed}\n", int(peak)


def table(rows):
    """Returns the rows as a Markdown table."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.4f}" if value < 1 else f"{value:.2f}"
        return f"{value:,}" if isinstance(value, int) else value

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def median_seconds(run, inputs=(None,), budget=3.0, at_least=3):
    """The median time of `run(input)` over `budget` seconds, after one call to warm up. `run` must block."""
    inputs, times = itertools.cycle(inputs), []
    run(next(inputs))
    while len(times) < at_least or sum(times) < budget:
        start = time.perf_counter()
        run(next(inputs))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(timers, rounds=3):
    """Each timer's best result. They take turns, so that a slow spell of a shared machine falls on none alone."""
    results = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: min(result[name] for result in results) for name in timers}
