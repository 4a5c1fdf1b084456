"""Writes a stream of activations to a store for each layer. Each host takes a share of the shards."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bsf_jax.data.shard_writer import default_shard_tokens, write_shards
from bsf_jax.data.stream import Stream
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats import documents, files, paths
from bsf_jax.formats.documents import Document
from bsf_jax.formats.store import HEADER, OUTPUTS, Store, bytes_per_token
from bsf_jax.jobs.shares import claim_outputs, finish_on_all_hosts

_log = logging.getLogger(__name__)


def harvest(stream: Stream, out: paths.PathLike, shard_tokens: int | None = None) -> Store:
    """Writes a stream's activations to a store in `out`. If it is killed, the same call writes the missing shards."""
    return harvest_layers(stream, {stream.contents.site.layer: out}, shard_tokens)[0]


def harvest_layers(stream: Stream, outs: Mapping[int, paths.PathLike], shard_tokens: int | None = None) -> list[Store]:
    """Like `harvest`, for a store at each of several layers, from one pass of the model. `outs` is by layer."""
    earlier = earlier_header(outs.values())
    stream = stream.resuming(earlier)
    stream.report_omissions()
    streams = {paths.to_path(out): stream.at(layer) for layer, out in outs.items()}
    shard_tokens = shard_tokens or default_shard_tokens(stream.contents.tokens, stream.contents.width)
    with claim_outputs(streams, HEADER, OUTPUTS, lambda: _check_same(streams)) as leases:
        unwritten = [set(shards) for shards in hosts.on_first(lambda: _prepare(streams, shard_tokens))]
        hosts.gather(lambda: _check_same(streams))  # each host's stream, against the headers that the first wrote
        stores = [Store(folder) for folder in streams]
        finish_on_all_hosts(
            lambda: write_shards(stream, stores, unwritten, leases), f"The harvest into {stores[0].folder}"
        )
    return stores


def earlier_header(outs: Iterable[paths.PathLike]) -> dict[str, Any]:
    """Returns the header of a store that an earlier start left in one of the folders. It is empty if there is none."""

    def read() -> dict[str, Any]:
        folders = [folder for folder in map(paths.to_path, outs) if (folder / HEADER).exists()]
        return Store(folders[0]).header if folders else {}

    return hosts.on_first(read)


def _check_same(streams: Mapping[Path, Stream]) -> None:
    for folder, stream in streams.items():
        if (folder / HEADER).exists():
            advice = f"{folder} holds another harvest. Choose a new folder."
            files.refuse_changes(Store(folder).contents.flat(), stream.contents.flat(), advice)


def _prepare(streams: Mapping[Path, Stream], shard_tokens: int) -> list[list[int]]:
    """Writes all but the shards, and returns those that each store still lacks."""
    _check_same(streams)
    folder, stream = next(iter(streams.items()))
    size = bytes_per_token(stream.contents.width)
    new = [path for path in streams if not (path / HEADER).exists()]
    paths.check_space(folder, len(new) * stream.contents.tokens * size, "The harvest")
    for path in new:
        Store.create(path, streams[path].contents, max(1, shard_tokens // stream.layout.context_length))
    stores = list(map(Store, streams))
    vocabulary = functools.cache(stream.vocabulary)
    if len({store.windows_per_shard for store in stores}) > 1:
        raise BsfError("The layers' stores have shards of different sizes. Harvest them one at a time.")
    for store in stores:
        if not store.has_index:
            store.write_index(stream.layout, vocabulary())
        # The same tokens may now come with other fields, such as a corrected domain.
        if not stream.stamp or documents.read_stamp(store.folder) != stream.stamp:
            documents.write_documents(store.folder, _documents_for(store, stream), stream.stamp)
    unwritten = [store.unwritten_shards() for store in stores]
    tokens = sum(int(np.ptp(stores[0].shard_edges(shard))) for shard in itertools.chain(*unwritten))
    paths.check_space(folder, tokens * size, "The harvest")
    for store, shards in zip(stores, unwritten, strict=True):
        _log.info(
            f"Harvesting {store.contents.tokens:,} tokens of {len(store.layout.document_ids):,} documents into "
            f"{store.folder}: {tqdm.format_sizeof(store.contents.tokens * size, 'B')}. "
            f"Shards left to write: {len(shards)} of {store.num_shards}."
        )
    return unwritten


def _documents_for(store: Store, stream: Stream) -> Iterator[bytes]:
    """Yields the stream's documents in the order of the store's ids, which its shards already hold."""
    ids_in_stream = np.full(store.layout.document_ids.max() + 1, -1)
    ids_in_stream[store.layout.document_ids] = stream.layout.document_ids
    packed = stream.packed_documents(ids_in_stream[ids_in_stream >= 0])
    no_rows = documents.pack(Document("", "", {}))
    return (next(packed) if i >= 0 else no_rows for i in ids_in_stream)
