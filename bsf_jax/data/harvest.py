"""Writes a stream of activations to a store. Each host takes a share of the shards."""

import concurrent.futures
import itertools
import logging
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bsf_jax import hosts
from bsf_jax.data.stream import Stream
from bsf_jax.errors import Cancelled
from bsf_jax.formats import files, paths
from bsf_jax.formats.store import HEADER, OUTPUTS, Store, bytes_per_token
from bsf_jax.jobs.lease import Lease, claim

_log = logging.getLogger(__name__)


def harvest(stream: Stream, out: paths.PathLike, shard_tokens: int | None = None) -> Store:
    """Writes the shards that `out` lacks. A kill loses only those in progress."""
    folder, contents = paths.to_path(out), stream.contents
    # Small stores get small shards, so that a slow machine saves its work often.
    shard_tokens = shard_tokens or min(max(contents.tokens // 256, 2**14), 2**28 // bytes_per_token(contents.width))
    hosts.gather(lambda: _check_same(stream, folder))  # before the claim, which would mark a good store as failed
    with claim(folder, HEADER, OUTPUTS) as lease:
        shards = hosts.on_first(lambda: _prepare(stream, folder, shard_tokens))
        hosts.gather(lambda: _check_same(stream, folder))
        store = Store(folder)
        if not all(hosts.gather(lambda: _write_shards(stream, store, shards, lease))):
            raise Cancelled(f"The harvest into {folder} was cancelled. The same command resumes it.")
        lease.report(step=store.num_shards, steps=store.num_shards)
    return store


def _check_same(stream: Stream, folder: Path) -> None:
    if (folder / HEADER).exists():
        advice = f"{folder} holds another harvest. Choose a new folder."
        files.refuse_changes(Store(folder).contents.flat(), stream.contents.flat(), advice)


def _prepare(stream: Stream, folder: Path, shard_tokens: int) -> list[int]:
    """Writes all but the shards, and returns those that are still to write."""
    contents = stream.contents
    _check_same(stream, folder)
    if not (folder / HEADER).exists():
        _check_space(stream, folder, contents.tokens)
        Store.create(folder, contents, max(1, shard_tokens // contents.site.context_length))
    store = Store(folder)
    if not store.has_index:
        documents = itertools.islice(stream.documents(), stream.layout.document_ids.max() + 1)
        store.write_index(stream.layout, documents, stream.vocabulary())
    shards = store.unwritten_shards()
    _check_space(stream, folder, _tokens_in(store, shards))
    _log.info(
        f"Harvesting {contents.tokens:,} tokens of {len(store.layout.document_ids):,} documents into {folder}: "
        f"{_size(stream, contents.tokens)} in {store.num_shards} shards, {len(shards)} still to write."
    )
    return shards


def _write_shards(stream: Stream, store: Store, shards: list[int], lease: Lease) -> bool:
    """Returns whether this host wrote its whole share. For progress, the others are taken to keep pace with it."""
    mine, total, remaining = hosts.my_share(shards), store.contents.tokens, _tokens_in(store, shards)
    progress = tqdm(total=total, initial=total - remaining, desc="Harvesting", unit="tok", unit_scale=True)
    started, done = time.monotonic(), 0
    lease.report(step=store.num_shards - len(shards), steps=store.num_shards)
    with progress, concurrent.futures.ThreadPoolExecutor(1) as writer:
        written = writer.submit(lambda: None)
        for shard in itertools.takewhile(lambda _: not lease.is_cancelled, mine):
            windows = shard * store.windows_per_shard + np.arange(len(store.shard_edges(shard)) - 1)
            activations = stream.read(windows)
            written.result()
            lease.check_held()
            written = writer.submit(store.write_shard, shard, activations, stream.read(windows, "token_ids"))
            done += 1
            left, seconds = 1 - done / len(mine), time.monotonic() - started
            progress.update(total - round(left * remaining) - progress.n)
            lease.report(
                step=store.num_shards - round(left * len(shards)),
                tokens_per_second=(1 - left) * remaining / seconds,
                seconds_left=seconds * left / (1 - left),
            )
        written.result()
    return done == len(mine)


def _tokens_in(store: Store, shards: list[int]) -> int:
    return sum(int(np.ptp(store.shard_edges(shard))) for shard in shards)


def _check_space(stream: Stream, folder: Path, tokens: int) -> None:
    paths.check_space(folder, tokens * bytes_per_token(stream.contents.width), "The harvest")


def _size(stream: Stream, tokens: int) -> str:
    return tqdm.format_sizeof(tokens * bytes_per_token(stream.contents.width), "B")
