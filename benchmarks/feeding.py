"""What it costs the host to feed the devices, at d=5120: from a stream, and from a store in the page cache."""

import contextlib
import itertools
import tempfile
import threading
import time
import unittest.mock
from pathlib import Path

import numpy as np
import psutil
from jax.sharding import NamedSharding

from benchmarks.common import LARGE, in_turns
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import StoreSource, whole
from bsf_jax.devices.mesh import BY_TOKEN, make_mesh

_BUFFER_TOKENS = 2**16
_STEPS_PER_BUFFER = _BUFFER_TOKENS // LARGE.B


def run(arguments):
    from benchmarks import random_models
    from bsf_jax import lm
    from bsf_jax.data.harvest import harvest
    from bsf_jax.data.stream import TextStream

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        random_models.save_model("wide and thin", folder / "model")
        text = random_models.save_text(folder / "text.jsonl", 2 * _BUFFER_TOKENS)
        stream = TextStream(lm.load(folder / "model"), 0, [text], 2 * _BUFFER_TOKENS)
        store = harvest(stream, folder / "store")
        seconds = in_turns({"store": lambda: _seconds_per_token(store), "bare": lambda: _bare_seconds_per_token(store)})
        yield {
            "host CPU for a streamed token (us)": 1e6 * _host_seconds_per_token(stream),
            "store (tokens/s)": 1 / seconds["store"],
            "bare read and copy (tokens/s)": 1 / seconds["bare"],
            "store / bare": seconds["bare"] / seconds["store"],
        }


def _batches(source, buffers):
    split = whole(source)
    order = Order(split.chunk_lengths, 0, LARGE.B, _BUFFER_TOKENS)
    sharding = NamedSharding(make_mesh(1, 1, 1), BY_TOKEN)
    return contextlib.closing(
        iter(batches([source], split.chunks, order, range(buffers * _STEPS_PER_BUFFER), sharding))
    )


def _seconds_per_token(store, buffers=12):
    start = time.perf_counter()
    with _batches(StoreSource(store), buffers) as data:
        tokens = sum(len(batch.block_until_ready()) for (batch,) in data)
    return (time.perf_counter() - start) / tokens


def _bare_seconds_per_token(store):
    """One thread reads each shard into memory that it has used before, and copies it once. Nothing is checked."""
    paths = [store.shard_path(shard) for shard in range(store.num_shards)]
    read, copy = np.ones((2, max(path.stat().st_size for path in paths)), np.uint8)
    start = time.perf_counter()
    for path in paths:
        with path.open("rb") as file:
            size = file.readinto(read)
        copy[:size] = read[:size]
    return (time.perf_counter() - start) / store.contents.tokens


def _host_seconds_per_token(stream):
    """Python's threads are the host. XLA's own threads stand for the devices, and are not counted."""

    def host_seconds():
        python = {thread.native_id for thread in threading.enumerate()}
        return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in python)

    as_on_a_gpu = unittest.mock.patch("jax.default_backend", return_value="gpu")  # passes then have a GPU's size
    with as_on_a_gpu, _batches(stream, 100) as data:
        for (batch,) in itertools.islice(data, 2 * _STEPS_PER_BUFFER):  # every shape is compiled meanwhile
            batch.block_until_ready()
        start = host_seconds()
        tokens = sum(len(batch.block_until_ready()) for (batch,) in itertools.islice(data, 2 * _STEPS_PER_BUFFER))
        return (host_seconds() - start) / tokens
