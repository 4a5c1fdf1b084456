"""Checks what running a model in bfloat16 costs, and turns to float32 where that is too much."""

import logging

import jax
import numpy as np
from jaxtyping import Float

from bsf_jax.config import FIELDS
from bsf_jax.data.stream import Stream
from bsf_jax.devices import hosts
from bsf_jax.formats.normalization import fit_normalization

_log = logging.getLogger(__name__)
_CHECKED_TOKENS = 4096
# During the check the devices hold both types, which is three times the bfloat16 weights, and a pass needs room too.
_MOST_SHARE_OF_MEMORY = 1 / 4


def in_accurate_type(stream: Stream, most_noise: float) -> Stream:
    """Returns the stream, or the same in float32 if bfloat16 adds more noise than this share of the variance.

    Every host must call it at the same point.
    """
    if stream.model.dtype != "bfloat16":
        return stream
    if not all(hosts.gather(lambda: _fits_in_both_types(stream))):
        _log.info("The model runs in bfloat16. The devices have no room to compare that with float32.")
        return stream
    exact = stream.in_float32()
    windows = np.flatnonzero(stream.chunk_edges[:-1] < _CHECKED_TOKENS)
    noise = max(hosts.gather(lambda: noise_share(stream.read(windows), exact.read(windows))))
    chosen = exact if noise > most_noise else stream
    _log.info(
        f"The model runs in {chosen.model.dtype}. Rounding to bfloat16 adds noise of {noise:.2%} of the activations' "
        f"variance, and data.max_rounding_noise is {most_noise:.2%}."
    )
    return chosen


def noise_share(rounded: Float[np.ndarray, "N d"], exact: Float[np.ndarray, "N d"]) -> float:
    """Returns the FVU of the rounded activations, taken as a reconstruction of the exact ones."""
    exact = exact.astype(np.float32)
    if len(np.unique(exact, axis=0)) < 2:
        return 0.0
    normalization = fit_normalization(exact, float(FIELDS["data.max_norm_ratio"].default))
    errors = (rounded.astype(np.float32) - exact)[normalization.keeps(exact)]
    return float(np.mean((errors * normalization.scale) ** 2))


def _fits_in_both_types(stream: Stream) -> bool:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    weights, _ = stream.model.cost(stream.site.layer, jax.local_device_count())
    return not memory or weights <= _MOST_SHARE_OF_MEMORY * memory
