"""The settings that follow from the dictionary, the data and the run's length, unless the config gives them."""

import math
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from bsf_jax.formats.paths import is_remote
from bsf_jax.training import footprint
from bsf_jax.training.build import sizes_of

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

_BUCKET_READ_BYTES = 2**22
_BUFFER_BYTES = 2**30
_REUSED_BUFFER_BYTES = 2**31
_LEAST_WINDOWS = 1024  # in a buffer, as in the smallest one at a context of 128
_LONG_CONTEXT_BUFFER_BYTES = 2**32
_WARM_START_SHARE = 0.1  # of the usual learning rate, which would undo what the dictionary has learnt
# docs/data.md has the measurements behind the limits of reuse.
_MOST_REUSE = 4
_MOST_BUFFERS = 2  # reusing each of many buffers in turn is no better than using it once
_LEAST_FIRINGS = 2  # of an average block in one buffer, for each dimension of the data


def derive_settings(
    config: ConfigDict, width: int, available_tokens: int, reuse: int = 1, context_length: int = 0
) -> dict[str, Any]:
    """Returns a value for each setting that may be left at 0. None depends on the hardware.

    `reuse` stands in for a `data.reuse` of 0. For a stream, it comes from `default_reuse`.
    `context_length` is that of saved activations, if they have one.
    """
    reuse = config.data.reuse or reuse
    train = config.train
    tokens_per_use = config.model.num_blocks / config.model.k  # of an average block
    batch_size = train.batch_size or _batch_size(train.tokens, available_tokens)
    steps = train.tokens // batch_size
    dead_after_tokens = round(max(500 * tokens_per_use, min(train.tokens / 50, 10_000_000)))
    if not train.start_from:  # in a short warm start, this would declare the parent's rare blocks dead
        dead_after_tokens = min(dead_after_tokens, max(1, steps // 5) * batch_size)
    turn = _turn_per_step(steps, width, config.optimizer.rate_factor) * (_WARM_START_SHARE if train.start_from else 1)
    return {
        "data.read_tokens": _read_tokens(config, width),
        "data.reuse": reuse,
        "data.shuffle_tokens": shuffle_tokens(config, width, reuse, context_length),
        "model.total_dimensions": config.model.total_dimensions or _total_dimensions(config.model),
        "train.batch_size": batch_size,
        "train.learning_rate": train.learning_rate or turn / math.sqrt(width),
        "train.dead_after_tokens": train.dead_after_tokens or dead_after_tokens,
    }


def shuffle_tokens(config: ConfigDict, width: int, reuse: int, context_length: int = 0) -> int:
    """Returns the size of the shuffle buffer."""
    if config.data.shuffle_tokens:
        return config.data.shuffle_tokens
    tokens = max(2**17, min(_BUFFER_BYTES // (2 * width), 2**19), 256 * _read_tokens(config, width))
    # The tokens of a window are alike, so a buffer mixes only as well as it has many windows.
    enough_windows = _LEAST_WINDOWS * (context_length or config.data.context_length)
    tokens = max(tokens, min(enough_windows, _LONG_CONTEXT_BUFFER_BYTES // (2 * width)))
    if config.data.text:  # a long stream's buffer still fills a pass on each of 64 devices
        tokens = max(tokens, min(config.train.tokens // 256, max(2**20, enough_windows)))
    if reuse > 1:  # the more tokens lie between two uses of one, the less it is overfitted
        tokens = max(tokens, min(_REUSED_BUFFER_BYTES // (2 * width), 2**20))
    return min(tokens, 2**26)


def default_reuse(config: ConfigDict, model: "LanguageModel") -> int:
    """Returns how many times a run should train on each activation, since this model takes long to compute them.

    It follows from sizes alone, never from timing or hardware.
    """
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


def _read_tokens(config: ConfigDict, width: int) -> int:
    return config.data.read_tokens or (_BUCKET_READ_BYTES // (2 * width) if is_remote(config.data.path) else 1)


def _total_dimensions(model: ConfigDict) -> int:
    return max(model.k, model.num_blocks * model.block_size // 2) if model.adaptive else 0


def _batch_size(tokens: int, available_tokens: int) -> int:
    """Returns a power of two that grows as the square root of the run's length."""
    size = 2 ** min(13, max(6, round(math.log2(math.sqrt(tokens)))))
    return min(size, 2 ** int(math.log2(min(tokens, available_tokens))))


def _turn_per_step(steps: int, width: int, factor: float) -> float:
    """Returns the peak angle by which a step turns a frame. Long runs and wide, noisy gradients want short steps."""
    return min(0.6, factor * 7 / math.sqrt(steps) * (768 / width) ** 0.25)
