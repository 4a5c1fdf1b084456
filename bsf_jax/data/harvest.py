"""Writes a stream's activations to a store for each layer. Each host takes a share of the shards."""

import concurrent.futures
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bsf_jax.data.passes import Capacity
from bsf_jax.data.sources import Rows
from bsf_jax.data.stream import Stream
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, paths
from bsf_jax.formats.store import HEADER, OUTPUTS, Store, bytes_per_token
from bsf_jax.jobs.lease import Lease
from bsf_jax.jobs.shares import claim_outputs, finish_on_all_hosts, work_through

_log = logging.getLogger(__name__)
_PASSES_PER_GROUP = 2
_MOST_WRITERS = 16


def harvest(stream: Stream, out: paths.PathLike, shard_tokens: int | None = None) -> Store:
    """Writes a stream's activations to a store in `out`. If it is killed, the same call writes the missing shards."""
    return harvest_layers(stream, {stream.site.layer: out}, shard_tokens)[0]


def harvest_layers(stream: Stream, outs: Mapping[int, paths.PathLike], shard_tokens: int | None = None) -> list[Store]:
    """Like `harvest`, for a store at each of several layers, from one pass of the model. `outs` is by layer."""
    stream = stream.resuming(earlier_header(outs.values()))
    stream.report_omissions()
    streams = {paths.to_path(out): stream.at(layer, stream.site.kind) for layer, out in outs.items()}
    shard_tokens = shard_tokens or default_shard_tokens(stream.contents.tokens, stream.width)
    with claim_outputs(streams, HEADER, OUTPUTS, lambda: _check_same(streams)) as leases:
        unwritten = hosts.on_first(lambda: _prepare(streams, shard_tokens))
        hosts.gather(lambda: _check_same(streams))  # each host's stream, against the headers that the first wrote
        stores = [Store(folder) for folder in streams]
        job = f"The harvest into {stores[0].folder}"
        finish_on_all_hosts(lambda: _write_shards(stream, stores, list(map(set, unwritten)), leases), job)
    return stores


def earlier_header(outs: Iterable[paths.PathLike]) -> dict[str, Any]:
    """Returns the header of a store that an earlier start left in one of the folders. It is empty if there is none."""
    headers = (Store(out).header for out in outs if (paths.to_path(out) / HEADER).exists())
    return hosts.on_first(lambda: next(headers, {}))


def default_shard_tokens(tokens: int, width: int) -> int:
    """Returns the size of a shard. Small stores get small shards, so that a slow machine saves often."""
    return min(max(tokens // 256, 2**14), 2**28 // bytes_per_token(width))


def shards_per_group(tokens_per_shard: float, capacity: Capacity) -> int:
    """Returns how many shards to compute together, so that they fill the passes of a host's devices."""
    return math.ceil(_PASSES_PER_GROUP * capacity.devices * capacity.positions / tokens_per_shard)


def _check_same(streams: Mapping[Path, Stream]) -> None:
    for folder, stream in streams.items():
        if (folder / HEADER).exists():
            advice = f"{folder} holds another harvest. Choose a new folder."
            files.refuse_changes(Store(folder).contents.flat(), stream.identity, advice)


def _prepare(streams: Mapping[Path, Stream], shard_tokens: int) -> list[list[int]]:
    """Writes all but the shards, and returns those that each store still lacks."""
    _check_same(streams)
    folder, stream = next(iter(streams.items()))
    size = bytes_per_token(stream.width)
    new = [path for path in streams if not (path / HEADER).exists()]
    paths.check_space(folder, len(new) * stream.contents.tokens * size, "The harvest")
    for path in new:
        Store.create(path, streams[path].contents, max(1, shard_tokens // stream.layout.context_length))
    stores = list(map(Store, streams))
    if len({store.windows_per_shard for store in stores}) > 1:
        raise BsfError("The layers' stores have shards of different sizes. Harvest them one at a time.")

    vocabulary = functools.cache(stream.vocabulary)
    unwritten = []
    for store in stores:
        if not store.has_index:
            store.write_index(stream.layout, vocabulary())
        # The same tokens may now come with other fields, such as a corrected domain.
        if not stream.stamp or documents.read_stamp(store.folder) != stream.stamp:
            documents.write_documents(store.folder, _documents_for(store, stream), stream.stamp)
        unwritten.append(store.unwritten_shards())
        _log.info(
            f"Harvesting {store.contents.tokens:,} tokens of {len(store.layout.document_ids):,} documents into "
            f"{store.folder}: {tqdm.format_sizeof(store.contents.tokens * size, 'B')}. "
            f"Shards left to write: {len(unwritten[-1])} of {store.num_shards}."
        )
    tokens = sum(int(np.ptp(stores[0].shard_edges(shard))) for shards in unwritten for shard in shards)
    paths.check_space(folder, tokens * size, "The harvest")
    return unwritten


def _documents_for(store: Store, stream: Stream) -> Iterator[bytes]:
    """Yields the stream's documents in the order of the store's ids, which its shards already hold."""
    ids_in_stream = np.full(store.layout.document_ids.max() + 1, -1)
    ids_in_stream[store.layout.document_ids] = stream.layout.document_ids
    packed = stream.packed_documents(ids_in_stream[ids_in_stream >= 0])
    no_rows = documents.pack(documents.Document("", "", {}))
    return (next(packed) if i >= 0 else no_rows for i in ids_in_stream)


def _write_shards(stream: Stream, stores: list[Store], unwritten: list[set[int]], leases: list[Lease]) -> bool:
    """Writes this host's share of the shards that each store lacks. Returns False if the job was cancelled.

    Threads write one group of shards while the devices compute the next. A group is always computed whole. Its
    windows are then packed alike, so a resumed harvest writes the same bytes.
    """
    num_windows = len(stream.chunk_edges) - 1
    num_shards = stores[0].num_shards
    first_windows = np.append(np.arange(0, num_windows, stores[0].windows_per_shard), num_windows)  # of each shard
    first_rows = stream.chunk_edges[first_windows]
    group_size = shards_per_group(stream.contents.tokens / num_shards, Capacity.of_this_host())
    writing: list[concurrent.futures.Future[None]] = []

    def write(index: int, shard: int, wait: Callable[[], list[Rows]], first_row: int) -> None:
        rows = wait()[index][first_rows[shard] - first_row : first_rows[shard + 1] - first_row]
        token_ids = stream.read(np.arange(first_windows[shard], first_windows[shard + 1]), "token_ids")
        for lease in leases:
            lease.check_held()
        stores[index].write_shard(shard, rows, token_ids)

    def wait_for_writers() -> None:
        while writing:
            writing.pop().result()

    def compute(group: int) -> None:
        shards = range(group * group_size, min((group + 1) * group_size, num_shards))
        windows = np.arange(first_windows[shards.start], first_windows[shards.stop])
        wait = stream.start_capture(windows, [store.contents.site for store in stores])
        wait_for_writers()
        for index, missing in enumerate(unwritten):
            for shard in sorted(missing.intersection(shards)):
                writing.append(writers.submit(write, index, shard, wait, first_rows[shards.start]))

    groups_left = sorted({shard // group_size for shards in unwritten for shard in shards})
    group_tokens = np.add.reduceat(np.diff(first_rows), np.arange(0, num_shards, group_size))
    with concurrent.futures.ThreadPoolExecutor(_MOST_WRITERS) as writers:
        is_done = work_through(compute, groups_left, group_tokens, leases, "Harvesting")
        wait_for_writers()
    return is_done
