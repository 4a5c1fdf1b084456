"""The Grain pipeline from a source to batches on the devices. It prepares the next buffer while this one is used."""

import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from bsf_jax.data.order import Order
from bsf_jax.data.sources import Split, TextSource, stream_of
from bsf_jax.formats.shard import DTYPE
from bsf_jax.formats.store import Store

if TYPE_CHECKING:
    from bsf_jax.data.stream import Stream

BATCHES_AHEAD = 4

Batches = Generator[Float[Array, "B d"], None, None]


def batches(split: Split, order: Order, steps: range, sharding: NamedSharding) -> Batches:
    """Yields the global [B, d] batches of `steps`. This host reads or computes only the rows that its devices hold."""
    share = _HostShare(sharding, (order.batch_size, split.source.width))
    chunks = split.chunks

    def buffers(prepare: Callable[[Int[np.ndarray, " chunks"]], Any]) -> grain.IterDataset:
        """For each buffer: what `prepare` makes of its chunks, and the rows to pick from it at each step."""

        def one_buffer(index: int) -> tuple[Any, Int[np.ndarray, "steps rows"]]:
            buffer = order.buffer(index, share.rows)
            first_step = order.first_step(index)
            picks = buffer.picks[max(0, steps.start - first_step) : steps.stop - first_step]
            return prepare(chunks[buffer.chunks]), picks

        first = order.buffer_at(steps.start)
        indices = grain.MapDataset.range(first, order.buffer_at(steps[-1]) + 1 if steps else first)
        return indices.map(one_buffer).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1))

    source = split.source
    if (stream := stream_of(source)) and stream.model.backend == "jax":
        return _shuffled_on_devices(stream, buffers, share)
    if isinstance(source, TextSource) and isinstance(source.windows, Store):
        return _shuffled_on_host(buffers(_recycling_reader(source.windows)), share)
    return _shuffled_on_host(buffers(source.read), share)


class _HostShare:
    """The rows of a batch that this host's devices hold. On a TPU's torus, they need not be consecutive."""

    def __init__(self, sharding: NamedSharding, shape: tuple[int, int]):
        self._sharding = sharding
        self._shape = shape
        indices = sharding.addressable_devices_indices_map(shape)
        held = {device: np.arange(shape[0])[index[0]] for device, index in indices.items() if index}
        self.rows = np.unique(np.concatenate(list(held.values())))
        self.places = {device: np.searchsorted(self.rows, rows) for device, rows in held.items()}  # within `rows`

    def join(self, parts: dict[Any, Float[Array, "rows d"]]) -> Float[Array, "B d"]:
        """Makes the global batch from each device's part of it."""
        arrays = [parts[device] for device in self.places]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, arrays)


def _shuffled_on_host(buffers: grain.IterDataset, share: _HostShare) -> Batches:
    """A thread for each device picks its rows and sends them, a few batches ahead of the training."""

    def to_devices(step: tuple[Float[np.ndarray, "N d"], Int[np.ndarray, " rows"]]) -> Float[Array, "B d"]:
        activations, picks = step

        def send(device: Any) -> Float[Array, "rows d"]:
            return jax.device_put(activations.take(picks[share.places[device]], axis=0), device)

        return share.join(dict(zip(share.places, senders.map(send, share.places), strict=True)))

    with concurrent.futures.ThreadPoolExecutor(len(share.places)) as senders:
        on_devices = grain.experimental.FlatMapIterDataset(buffers, _EachStep()).map(to_devices)
        ahead = grain.experimental.ThreadPrefetchIterDataset(on_devices, prefetch_buffer_size=BATCHES_AHEAD)
        with contextlib.closing(iter(ahead)) as iterator:
            yield from iterator


def _shuffled_on_devices(stream: "Stream", buffers: Callable[..., grain.IterDataset], share: _HostShare) -> Batches:
    """Grain's thread packs the tokens. The model and the training then take turns on the devices, a buffer each."""
    # transformers takes seconds to import, which runs from disk need not wait for.
    from bsf_jax.data.device_buffer import DeviceBuffer

    # The model runs on all of the host's devices, and the mesh may have only one of them.
    any_places = next(iter(share.places.values()))
    places = np.stack([share.places.get(device, any_places) for device in jax.local_devices()])
    with contextlib.closing(iter(buffers(stream.passes_of))) as iterator:
        for passes, picks_by_step in iterator:
            buffer = DeviceBuffer(stream.model, stream.contents.site, passes)
            for picks in picks_by_step:
                yield share.join(dict(zip(jax.local_devices(), buffer.take(picks[places]), strict=True)))
            del buffer  # before the next is allocated


def _recycling_reader(store: Store) -> Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "N d"]]:
    """Reads into the memory of buffers that are done with. Fresh memory takes longer to fault in than to fill."""
    spare: list[np.ndarray] = []

    def read(windows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        count = int(store.layout.lengths_of(windows).sum())
        memory = spare.pop() if spare else None
        if memory is None or len(memory) < count:
            memory = np.empty((count + count // 4, store.contents.width), DTYPE)  # buffers differ a little in size
        rows = memory[:count]
        weakref.finalize(rows, spare.append, memory)
        return store.read(windows, out=rows)

    return read


class _EachStep(grain.experimental.FlatMapTransform):
    def flat_map(self, element: tuple[np.ndarray, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        activations, picks_by_step = element
        return [(activations, picks) for picks in picks_by_step]
