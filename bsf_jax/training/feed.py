"""The batches that runs share, and the statistics by which they are centred, scaled and masked."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import Source, Split
from bsf_jax.devices.mesh import batch_sharding
from bsf_jax.formats.normalization import STATISTICS_TOKENS, Normalization, fit_normalization

_log = logging.getLogger(__name__)
_MOST_SINKS = 0.05  # the largest share of tokens that may plausibly be attention sinks

Activations = dict[Source, Float[Array, "B d"]]  # of one step's tokens, at each place


class Feed:
    """Reads the data once for all runs, at every place that one of them reads or writes.

    Args:
        config: That of any of the runs, with its derived settings.
        training: The part of the data to train on.
        sources: The same tokens as `training` has, at each place.
        mesh: The devices to put the batches on.
        resources: It closes the readers.
    """

    def __init__(
        self,
        config: ConfigDict,
        training: Split,
        sources: Sequence[Source],
        mesh: Mesh,
        resources: contextlib.ExitStack,
    ):
        self.mesh = mesh
        self._config = config
        self._training = training
        self._sources = list(dict.fromkeys(sources))
        self._resources = resources
        self._first: list[Activations] = []  # the batches of the samples, which are trained on too, and not read twice
        self._rest: Iterator[Activations] = iter(())
        self._normalizations: dict[Source, Normalization] = {}

    def normalization(self, source: Source) -> Normalization:
        """Returns the statistics of the first batches at one place."""
        if not self._first:
            self._rest = self._open(first_step=1)
            self._first = list(itertools.islice(self._rest, -(-STATISTICS_TOKENS // self._config.train.batch_size)))
        if source not in self._normalizations:
            first = [activations[source] for activations in self._first]
            sample = np.concatenate([multihost_utils.process_allgather(batch, tiled=True) for batch in first])
            self._normalizations[source] = fit_normalization(sample, self._config.data.max_norm_ratio)
            _report_mask(self._normalizations[source], sample)
        return self._normalizations[source]

    def steps(self, first_step: int) -> Iterator[tuple[int, Activations]]:
        """Returns each step, counted from 1, with its activations. It is called once."""
        if first_step == 1 and self._first:
            return enumerate(itertools.chain(self._first, self._rest), start=1)
        return enumerate(self._open(first_step), start=first_step)

    def _open(self, first_step: int) -> Iterator[Activations]:
        config = self._config
        batch_size = config.train.batch_size
        order = Order(
            self._training.chunk_lengths,
            seed=config.seed,
            batch_size=batch_size,
            buffer_tokens=config.data.shuffle_tokens,
            run_tokens=config.data.read_tokens,
            reuse=config.data.reuse,
            # A run that reuses reads only what it needs, so that its last buffer is served as often as the others.
            most_tokens=tokens_to_read(config) if config.data.reuse > 1 else None,
        )
        steps = range(first_step - 1, config.train.tokens // batch_size)
        _report_use(config, self._training, steps.stop / order.steps_per_epoch)
        by_step = batches(self._sources, self._training.chunks, order, steps, batch_sharding(self.mesh, batch_size))
        self._resources.callback(by_step.close)
        return (dict(zip(self._sources, arrays, strict=True)) for arrays in by_step)


def tokens_to_read(config: ConfigDict) -> int:
    """Returns how many tokens a run reads or computes, in whole batches. `config` has its derived settings."""
    steps = config.train.tokens // config.train.batch_size
    return -(-steps // config.data.reuse) * config.train.batch_size


def _report_use(config: ConfigDict, data: Split, epochs: float) -> None:
    reuse = config.data.reuse
    if epochs > 1:
        _log.info(f"The data has {data.tokens:,} tokens to train on, so the run makes {reuse * epochs:.2f} passes.")
    if reuse > 1 or data.source.model:
        gets = "computes the activations of" if data.source.model else "reads"
        times = f"{reuse} times" if reuse > 1 else "once"
        _log.info(f"The run {gets} {tokens_to_read(config):,} tokens, and trains on each {times} (data.reuse).")


def _report_mask(normalization: Normalization, sample: Float[np.ndarray, "N d"]) -> None:
    with np.errstate(over="ignore"):
        is_masked = ~normalization.keeps(sample.astype(np.float32))
    _log.info(
        f"Masking tokens whose norm is 0 or over {normalization.max_norm:.4g}: "
        f"{is_masked.mean():.2%} of the first {len(sample):,}."
    )
    if (sample.any(1) & is_masked).mean() > _MOST_SINKS:
        _log.warning(
            "That is more than attention sinks account for. If the data's files differ in scale, rescale them. "
            "To train on the larger norms as they are, raise data.max_norm_ratio."
        )
