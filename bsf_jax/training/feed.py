"""The batches that runs share, and the statistics by which they are centred, scaled and masked."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from bsf_jax.data.inputs import Inputs
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import Split
from bsf_jax.devices.mesh import batch_sharding
from bsf_jax.formats.normalization import STATISTICS_TOKENS, Normalization, fit_normalization

_log = logging.getLogger(__name__)
_MOST_SINKS = 0.05  # the largest share of tokens that may plausibly be attention sinks


class Feed:
    """Reads the data once for all runs. `config` has its derived settings, and `resources` closes the readers."""

    def __init__(self, config: ConfigDict, inputs: Inputs, mesh: Mesh, resources: contextlib.ExitStack):
        self.inputs = inputs
        self.mesh = mesh
        self._config = config
        self._resources = resources
        self._from_first_step: Iterator[Array] | None = None

    @functools.cached_property
    def sample(self) -> tuple[Normalization, Float[Array, "N d"]]:
        """The statistics of the first batches, and their tokens. They are also trained on, and not read twice."""
        source = self._open(first_step=1)
        first = list(itertools.islice(source, -(-STATISTICS_TOKENS // self._config.train.batch_size)))
        self._from_first_step = itertools.chain(first, source)
        sample = np.concatenate([multihost_utils.process_allgather(batch, tiled=True) for batch in first])
        normalization = fit_normalization(sample, self._config.data.max_norm_ratio)
        _report_mask(normalization, sample)
        return normalization, jnp.concatenate(first)

    def batches(self, first_step: int) -> Iterator[tuple[int, Float[Array, "B d"]]]:
        """Returns each step, counted from 1, with its batch. It is called once."""
        vars(self).pop("sample", None)  # frees its memory on the devices
        if first_step == 1 and self._from_first_step:
            return enumerate(self._from_first_step, start=1)
        return enumerate(self._open(first_step), start=first_step)

    def _open(self, first_step: int) -> Iterator[Array]:
        config = self._config
        data = self.inputs.training
        batch_size = config.train.batch_size
        steps = config.train.tokens // batch_size
        order = order_of(config, data.chunk_lengths)
        _report_use(config, data, order)
        sharding = batch_sharding(self.mesh, batch_size)
        source = batches([data.source], data.chunks, order, range(first_step - 1, steps), sharding)
        return (batch for (batch,) in self._resources.enter_context(contextlib.closing(source)))


def tokens_to_read(config: ConfigDict) -> int:
    """Returns how many tokens a run reads or computes, in whole batches. `config` has its derived settings."""
    steps = config.train.tokens // config.train.batch_size
    return -(-steps // config.data.reuse) * config.train.batch_size


def order_of(config: ConfigDict, chunk_lengths: Int[np.ndarray, " chunks"]) -> Order:
    """Returns the order of a run's tokens. `config` has its derived settings."""
    data = config.data
    # A run that reuses reads only what it needs, so that its last buffer is served as often as the others.
    most_tokens = tokens_to_read(config) if data.reuse > 1 else None
    return Order(
        chunk_lengths,
        seed=config.seed,
        batch_size=config.train.batch_size,
        buffer_tokens=data.shuffle_tokens,
        run_tokens=data.read_tokens,
        reuse=data.reuse,
        most_tokens=most_tokens,
    )


def _report_use(config: ConfigDict, data: Split, order: Order) -> None:
    reuse = config.data.reuse
    steps = config.train.tokens // config.train.batch_size
    if steps > order.steps_per_epoch:
        passes = reuse * steps / order.steps_per_epoch
        _log.info(f"The data has {data.tokens:,} tokens to train on, so the run makes {passes:.2f} passes.")
    if reuse > 1 or data.source.model:
        gets = "computes the activations of" if data.source.model else "reads"
        times = f"{reuse} times" if reuse > 1 else "once"
        _log.info(f"The run {gets} {tokens_to_read(config):,} tokens, and trains on each {times} (data.reuse).")


def _report_mask(normalization: Normalization, sample: Float[np.ndarray, "N d"]) -> None:
    with np.errstate(over="ignore"):
        kept = normalization.keeps(sample.astype(np.float32))
    _log.info(
        f"Masking tokens whose norm is 0 or over {normalization.max_norm:.4g}: "
        f"{1 - kept.mean():.2%} of the first {len(sample):,}."
    )
    if (sample.any(1) & ~kept).mean() > _MOST_SINKS:
        _log.warning(
            "That is more than attention sinks account for. If the data's files differ in scale, rescale them. "
            "To train on the larger norms as they are, raise data.max_norm_ratio."
        )
