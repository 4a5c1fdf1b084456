"""Which token fills each row of each batch, as a pure function of the seed and the step.

Each epoch shuffles runs of chunks and lays them end to end. A buffer is a stretch of that line, shuffled within each
chunk and folded into a [batch row, step] table, whose rows are then shuffled one by one. So a batch takes tokens from
all over its buffer, and a host that owns some rows of the batch needs only a stretch of whole chunks.

A buffer may be served several times over. Each time its rows are shuffled anew, so the batches are new.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from bsf_jax.errors import BsfError
from bsf_jax.formats.windows import edges_of, ranges


class Buffer(NamedTuple):
    """The chunks to read for a stretch of steps, and the rows to take from them at each step."""

    chunks: Int[np.ndarray, " n"]
    picks: Int[np.ndarray, "steps rows"]  # rows of those chunks, once read and joined


class Order:
    """The order of a run's tokens.

    Args:
        chunk_lengths: The tokens in each chunk of the training data.
        seed: The run's seed.
        batch_size: The tokens in a step.
        buffer_tokens: About how many tokens are read and mixed at a time.
        run_tokens: Neighbouring chunks are shuffled together, in runs of about this many tokens.
        reuse: How many times each buffer is served before the next.
        most_tokens: An epoch reads no more than this. None reads all of the data.
    """

    def __init__(
        self,
        chunk_lengths: Int[np.ndarray, " chunks"],
        seed: int,
        batch_size: int,
        buffer_tokens: int,
        run_tokens: int = 1,
        reuse: int = 1,
        most_tokens: int | None = None,
    ):
        tokens = int(chunk_lengths.sum())
        if tokens < batch_size:
            raise BsfError(f"There are {tokens:,} tokens to train on, fewer than train.batch_size={batch_size}.")
        self._chunk_lengths = chunk_lengths
        self._seed = seed
        self._reuse = reuse
        self.batch_size = batch_size
        run_starts = np.flatnonzero(np.diff(edges_of(chunk_lengths)[:-1] // run_tokens, prepend=-1))
        self._run_edges = np.append(run_starts, len(chunk_lengths))
        self._batches_per_epoch = min(tokens, most_tokens or tokens) // batch_size  # that are read
        self.steps_per_epoch = reuse * self._batches_per_epoch
        # Buffers of nearly equal size: a short last one would mix badly.
        self._buffers_per_epoch = -(-self._batches_per_epoch // max(1, buffer_tokens // batch_size))
        self._shuffled = functools.lru_cache(maxsize=1)(self._shuffle)

    def first_step(self, buffer: int) -> int:
        """Returns the first step that takes its batch from this buffer."""
        return self._reuse * self._batches_before(buffer)

    def buffer_at(self, step: int) -> int:
        """Returns the number of the buffer that a step takes its batch from."""
        return step // self._reuse * self._buffers_per_epoch // self._batches_per_epoch

    def buffer(self, buffer: int, rows: Int[np.ndarray, " rows"] | slice = slice(None)) -> Buffer:
        """Returns what to read for these rows of every batch in a buffer."""
        epoch, within = divmod(buffer, self._buffers_per_epoch)
        chunks, edges = self._shuffled(epoch)
        first = self._batches_before(within) * self.batch_size
        stop = self._batches_before(within + 1) * self.batch_size
        table = np.arange(first, stop).reshape(self.batch_size, -1)[rows]
        owners = np.searchsorted(edges, table, side="right") - 1
        needed, which = np.unique(owners, return_inverse=True)

        # Only the chunks that these rows need are shuffled. The noise is the whole buffer's, so all hosts agree.
        starts = edges[needed].clip(min=first)
        stops = edges[needed + 1].clip(max=stop)
        tokens = ranges(starts, stops)
        noise = np.random.default_rng([self._seed, 1, buffer]).random(stop - first)[tokens - first]
        shuffled = tokens[np.argsort(np.repeat(np.arange(len(needed)), stops - starts) + noise)]
        picked = shuffled[np.searchsorted(tokens, table)]

        shifts = edges_of(edges[needed + 1] - edges[needed])[:-1] - edges[needed]
        picks = picked + shifts[which]

        # Each use of the buffer shuffles every row anew. All rows are drawn, so that hosts agree.
        rng = np.random.default_rng([self._seed, 2, buffer])
        steps = np.tile(np.arange(picks.shape[1]), (self.batch_size, 1))
        uses = [np.take_along_axis(picks, rng.permuted(steps, axis=1)[rows], axis=1) for _ in range(self._reuse)]
        return Buffer(chunks[needed], np.hstack(uses).T)

    def _batches_before(self, buffer: int) -> int:
        """Returns how many batches of tokens the earlier buffers hold."""
        return -(-buffer * self._batches_per_epoch // self._buffers_per_epoch)

    def _shuffle(self, epoch: int) -> tuple[Int[np.ndarray, " chunks"], Int[np.ndarray, " chunks+1"]]:
        runs = np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._run_edges) - 1)
        chunks = ranges(self._run_edges[runs], self._run_edges[runs + 1])
        return chunks, edges_of(self._chunk_lengths[chunks])
