"""Writes a stream of activations to a store."""

import concurrent.futures
import itertools
import logging
import shutil
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bsf_jax.data.stream import Stream
from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.store import HEADER, OUTPUTS, Store

_log = logging.getLogger(__name__)


def harvest(stream: Stream, out: files.PathLike, shard_tokens: int | None = None) -> Store:
    """Writes the shards that `out` lacks. A kill loses only those in progress."""
    folder, contents = files.local_path(out), stream.contents
    # Small stores get small shards, so that a slow machine saves its work often.
    shard_tokens = shard_tokens or min(max(contents.tokens // 256, 2**14), 2**28 // contents.bytes_per_token)
    with files.claim(folder, HEADER, OUTPUTS):
        if (folder / HEADER).exists():
            store = Store(folder)
            if changes := files.differences(store.contents.flat(), contents.flat()):
                raise BsfError("\n".join([f"{folder} holds another harvest. Choose a new folder.", *changes]))
        else:
            _check_space(stream, folder, contents.tokens)
            store = Store.create(folder, contents, max(1, shard_tokens // contents.site.context_length))
        if not store.has_index:
            documents = itertools.islice(stream.documents(), stream.layout.document_ids.max() + 1)
            store.write_index(stream.layout, documents, stream.vocabulary())
        _write_shards(stream, store)
    return store


def _write_shards(stream: Stream, store: Store) -> None:
    shards, total = store.unwritten_shards(), store.contents.tokens
    remaining = sum(int(np.ptp(store.shard_edges(shard))) for shard in shards)
    _check_space(stream, store.folder, remaining)
    _log.info(
        f"Harvesting {total:,} tokens of {len(store.layout.document_ids):,} documents into {store.folder}: "
        f"{_size(stream, total)} in {store.num_shards} shards, {len(shards)} still to write."
    )
    progress = tqdm(total=total, initial=total - remaining, desc="Harvesting", unit="tok", unit_scale=True)
    with progress, concurrent.futures.ThreadPoolExecutor(1) as writer:
        written = writer.submit(lambda: None)
        for shard in shards:
            windows = shard * store.windows_per_shard + np.arange(len(store.shard_edges(shard)) - 1)
            activations = stream.read(windows)
            written.result()
            written = writer.submit(store.write_shard, shard, activations, stream.read(windows, "token_ids"))
            progress.update(len(activations))
        written.result()


def _check_space(stream: Stream, folder: Path, tokens: int) -> None:
    free = shutil.disk_usage(folder).free
    if tokens * stream.contents.bytes_per_token > free:
        raise BsfError(f"The harvest needs {_size(stream, tokens)}, and {folder} has {_bytes(free)} free.")


def _size(stream: Stream, tokens: int) -> str:
    return _bytes(tokens * stream.contents.bytes_per_token)


def _bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
