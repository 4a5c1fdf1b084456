"""Computes and writes a harvest's shards. Threads write one group of shards while the devices compute the next."""

import concurrent.futures
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from bsf_jax.data.passes import Capacity
from bsf_jax.data.stream import Stream
from bsf_jax.formats.store import Store, bytes_per_token
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.shares import work_through

_PASSES_PER_GROUP = 2
_MOST_WRITERS = 16


def default_shard_tokens(tokens: int, width: int) -> int:
    """Returns the size of a shard. Small stores get small shards, so that a slow machine saves often."""
    return min(max(tokens // 256, 2**14), 2**28 // bytes_per_token(width))


def shards_per_group(tokens_per_shard: float, capacity: Capacity) -> int:
    """Returns how many shards to compute together, so that they fill the passes of a host's devices."""
    return math.ceil(_PASSES_PER_GROUP * capacity.devices * capacity.positions / tokens_per_shard)


def write_shards(stream: Stream, stores: list[Store], unwritten: list[set[int]], leases: list[Lease]) -> bool:
    """Writes this host's share of the shards that each store lacks. Returns False if the job was cancelled.

    A group is always computed whole. Its windows are then packed alike, so a resumed harvest writes the same bytes.
    """
    first = stores[0]
    shard_edges = first.layout.window_edges[:-1][:: first.windows_per_shard]
    shard_edges = np.append(shard_edges, first.contents.tokens)
    group_size = shards_per_group(first.contents.tokens / first.num_shards, Capacity.of_this_host())
    writing: list[concurrent.futures.Future[None]] = []

    def windows_of(first_shard: int, shards: int) -> Int[np.ndarray, " n"]:
        stop = min((first_shard + shards) * first.windows_per_shard, len(first.layout.window_edges) - 1)
        return np.arange(first_shard * first.windows_per_shard, stop)

    def write(index: int, shard: int, captured: Callable[[], list[np.ndarray]], first_row: int) -> None:
        rows = captured()[index][shard_edges[shard] - first_row : shard_edges[shard + 1] - first_row]
        for lease in leases:
            lease.check_held()
        stores[index].write_shard(shard, rows, stream.read(windows_of(shard, 1), "token_ids"))

    def wait_for_writers() -> None:
        while writing:
            writing.pop().result()

    def compute(group: int) -> None:
        shards = range(group * group_size, (group + 1) * group_size)
        layers = [store.contents.site.layer for store in stores]
        captured = stream.start_capture(windows_of(shards.start, group_size), layers)
        wait_for_writers()
        for index, missing in enumerate(unwritten):
            for shard in sorted(missing.intersection(shards)):
                writing.append(writers.submit(write, index, shard, captured, shard_edges[shards.start]))

    groups_left = sorted({shard // group_size for shards in unwritten for shard in shards})
    group_tokens = np.add.reduceat(np.diff(shard_edges), np.arange(0, first.num_shards, group_size))
    with concurrent.futures.ThreadPoolExecutor(_MOST_WRITERS) as writers:
        is_done = work_through(compute, groups_left, group_tokens, leases, "Harvesting")
        wait_for_writers()
    return is_done
