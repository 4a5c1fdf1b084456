"""Chooses `data.reuse`: how many times a stream's activations are trained on, since they are dear to compute.

The choice follows from sizes alone, never from timing or hardware, and a run keeps it once it has begun.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training import footprint
from bsf_jax.training.build import sizes_of
from bsf_jax.training.defaults import shuffle_tokens
from bsf_jax.training.peers import with_peers

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

# docs/data.md has the measurements behind these.
_MOST_REUSE = 4
_MOST_BUFFERS = 2  # reusing each of many buffers in turn is no better than using it once
_LEAST_FIRINGS = 2  # of an average block in one buffer, for each dimension of the data


def default_reuse(config: ConfigDict, model: "LanguageModel") -> int:
    """Returns the reuse for one run that streams from this model."""
    if config.train.start_from:  # it is meant to fit new text, and reuse was measured only from a random start
        return 1
    sizes = sizes_of(config, model.width)
    _, model_operations = model.cost(config.data.layer, 1, config.data.context_length)
    # Each further use gains less than the one before, so the count grows more slowly than the model's cost.
    worthwhile = round(math.sqrt(model_operations / footprint.sparse_operations_per_token(sizes)))
    for reuse in range(min(worthwhile, _MOST_REUSE), 1, -1):
        tokens = config.train.tokens // reuse
        buffers = math.ceil(tokens / shuffle_tokens(config, sizes.width, reuse))
        firings = tokens / max(1, buffers) * sizes.k / sizes.num_blocks
        if buffers <= _MOST_BUFFERS and firings >= _LEAST_FIRINGS * sizes.width:
            return reuse
    return 1


def shared_reuse(runs: Sequence[tuple[ConfigDict, Workdir]], model: "LanguageModel") -> int:
    """Returns the reuse for runs that train together: that of any that has begun, or else the least of their defaults.

    The other runs of their sweep that have the same data count too, so that its table compares like with like.
    """
    configs = []
    for config, workdir in with_peers(runs):
        if workdir.is_used:
            return workdir.record["derived"].get("data.reuse", 1)  # the first release had no reuse
        configs.append(config)
    return min(default_reuse(config, model) for config in configs)
