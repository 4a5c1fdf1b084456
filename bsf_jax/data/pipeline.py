"""The Grain pipeline: buffers are read in one thread, and batches sent to the devices in another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from bsf_jax.data.order import Order
from bsf_jax.data.sources import Split

BATCHES_AHEAD = 4


def batches(split: Split, order: Order, steps: range, sharding: NamedSharding) -> grain.IterDataset:
    """The global [B, d] batches of `steps`. This host reads only the rows that its devices hold."""
    shape = order.batch_size, split.source.width
    rows = _local_rows(sharding, shape)

    def read(index: int) -> _Batches:
        buffer, first = order.buffer(index, rows), order.first_step(index)
        picks = buffer.picks[max(0, steps.start - first) : steps.stop - first]
        return _Batches(split.source.read(split.start + buffer.chunks), picks)

    def to_devices(batch: Float[np.ndarray, "rows d"]) -> Float[Array, "B d"]:
        return jax.make_array_from_process_local_data(sharding, batch, shape)

    first_buffer = order.buffer_at(steps.start)
    indices = grain.MapDataset.range(first_buffer, order.buffer_at(steps[-1]) + 1 if steps else first_buffer)
    buffers = indices.map(read).to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1))
    on_devices = grain.experimental.FlatMapIterDataset(buffers, _EachBatch()).map(to_devices)
    return grain.experimental.ThreadPrefetchIterDataset(on_devices, prefetch_buffer_size=BATCHES_AHEAD)


def _local_rows(sharding: NamedSharding, shape: tuple[int, int]) -> Int[np.ndarray, " rows"]:
    """On a TPU's torus, they need not be consecutive."""
    indices = sharding.addressable_devices_indices_map(shape).values()
    return np.unique(np.concatenate([np.arange(shape[0])[index[0]] for index in indices if index]))


@dataclasses.dataclass(frozen=True)
class _Batches(Sequence[Any]):
    """Gathers a batch when it is asked for, so that a buffer is never held twice."""

    rows: Float[np.ndarray, "N d"]
    picks: Int[np.ndarray, "steps rows"]

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, step: Any) -> Any:
        return self.rows.take(self.picks[step], axis=0)


class _EachBatch(grain.experimental.FlatMapTransform):
    def flat_map(self, element: _Batches) -> _Batches:
        return element
