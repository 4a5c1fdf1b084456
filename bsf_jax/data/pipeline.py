"""The Grain pipeline from sources to batches on the devices. It prepares the next buffer while this one is used."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from bsf_jax.data.order import Order
from bsf_jax.data.sources import Chunks, Rows, Source

BATCHES_AHEAD = 4

Batches = Generator[list[Float[Array, "B d"]], None, None]


def batches(sources: Sequence[Source], chunks: Chunks, order: Order, steps: range, sharding: NamedSharding) -> Batches:
    """Yields for each of `steps` a global [B, d] array from each source. Row i of each is of the same token.

    This host reads or computes only the rows that its devices hold.

    Args:
        sources: The same tokens, at one or more places. Streams are computed in one pass of their model.
        chunks: The chunks to take tokens from.
        order: The order of those chunks' tokens.
        steps: The steps, counted from 0.
        sharding: How a batch is divided among the devices.
    """
    share = _HostShare(sharding, order.batch_size)

    def buffers(prepare: Callable[[Chunks], Any]) -> grain.IterDataset:
        """For each buffer: what `prepare` makes of its chunks, and the rows to pick from it at each step."""

        def one_buffer(index: int) -> tuple[Any, Int[np.ndarray, "steps rows"]]:
            buffer = order.buffer(index, share.rows)
            first_step = order.first_step(index)
            picks = buffer.picks[max(0, steps.start - first_step) : steps.stop - first_step]
            return prepare(chunks[buffer.chunks]), picks

        first = order.buffer_at(steps.start)
        indices = grain.MapDataset.range(first, order.buffer_at(steps[-1]) + 1 if steps else first)
        return indices.map(one_buffer).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1))

    if (model := sources[0].model) and model.backend == "jax":
        return _shuffled_on_devices(sources, buffers, share)
    return _shuffled_on_host(buffers(sources[0].buffer_reader(sources)), share)


class _HostShare:
    """The rows of a batch that this host's devices hold. On a TPU's torus, they need not be consecutive."""

    def __init__(self, sharding: NamedSharding, batch_size: int):
        self._sharding = sharding
        self._batch_size = batch_size
        indices = sharding.addressable_devices_indices_map((batch_size, 1))
        held = {device: np.arange(batch_size)[index[0]] for device, index in indices.items() if index}
        self.rows = np.unique(np.concatenate(list(held.values())))
        self.of_device = {device: np.searchsorted(self.rows, rows) for device, rows in held.items()}  # within `rows`

    def join(self, parts: Sequence[Float[Array, "rows d"]]) -> Float[Array, "B d"]:
        """Makes the global batch from each device's part of it."""
        by_device = {part.device: part for part in parts}
        arrays = [by_device[device] for device in self.of_device]
        return jax.make_array_from_single_device_arrays((self._batch_size, parts[0].shape[1]), self._sharding, arrays)


def _shuffled_on_host(buffers: grain.IterDataset, share: _HostShare) -> Batches:
    """A thread for each device picks its rows and sends them, a few batches ahead of the training."""

    def to_devices(activations: Rows, picks: Int[np.ndarray, " rows"]) -> Float[Array, "B d"]:
        def send(device: Any) -> Float[Array, "rows d"]:
            return jax.device_put(activations.take(picks[share.of_device[device]], axis=0), device)

        return share.join(list(senders.map(send, share.of_device)))

    def one_step(step: tuple[list[Rows], Int[np.ndarray, " rows"]]) -> list[Float[Array, "B d"]]:
        by_place, picks = step
        return [to_devices(activations, picks) for activations in by_place]

    with concurrent.futures.ThreadPoolExecutor(len(share.of_device)) as senders:
        on_devices = grain.experimental.FlatMapIterDataset(buffers, _EachStep()).map(one_step)
        ahead = grain.experimental.ThreadPrefetchIterDataset(on_devices, prefetch_buffer_size=BATCHES_AHEAD)
        with contextlib.closing(iter(ahead)) as iterator:
            yield from iterator


def _shuffled_on_devices(
    streams: Sequence[Any], buffers: Callable[..., grain.IterDataset], share: _HostShare
) -> Batches:
    """Grain's thread packs the tokens. The model and the training then take turns on the devices, a buffer each."""
    # transformers takes seconds to import, which runs from disk need not wait for.
    from bsf_jax.data.device_buffer import DeviceBuffer

    # The model runs on all of the host's devices, and the mesh may have only one of them.
    any_rows = next(iter(share.of_device.values()))
    rows = np.stack([share.of_device.get(device, any_rows) for device in jax.local_devices()])
    with contextlib.closing(iter(buffers(streams[0].passes_of))) as iterator:
        for passes, picks_by_step in iterator:
            buffer = DeviceBuffer(streams[0].model, [stream.site for stream in streams], passes)
            for picks in picks_by_step:
                yield [share.join(parts) for parts in buffer.take(picks[rows])]
            del buffer  # before the next is allocated


class _EachStep(grain.experimental.FlatMapTransform):
    def flat_map(self, element: tuple[list[Rows], np.ndarray]) -> list[tuple[list[Rows], np.ndarray]]:
        by_place, picks_by_step = element
        return [(by_place, picks) for picks in picks_by_step]
