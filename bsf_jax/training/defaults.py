"""The settings that follow from the dictionary, the data and the run's length, unless the config gives them."""

import math
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.formats.paths import is_remote
from bsf_jax.model import CLASSES

_BUCKET_READ_BYTES = 2**22
_WARM_START_SHARE = 0.1  # of the usual learning rate, which would undo what the dictionary has learnt


def derive_settings(config: ConfigDict, width: int, available_tokens: int) -> dict[str, Any]:
    """Returns a value for each setting that may be left at 0. None depends on the hardware."""
    train = config.train
    tokens_per_use = config.model.num_blocks / config.model.k  # of an average block
    batch_size = train.batch_size or _batch_size(train.tokens, available_tokens)
    steps = train.tokens // batch_size
    dead_after_tokens = round(max(500 * tokens_per_use, min(train.tokens / 50, 10_000_000)))
    read_tokens = config.data.read_tokens or (_BUCKET_READ_BYTES // (2 * width) if is_remote(config.data.path) else 1)
    turn = _turn_per_step(steps, width, CLASSES[config.model.kind].frame_updates.rate_factor) * (
        _WARM_START_SHARE if train.start_from else 1
    )
    return {
        "data.read_tokens": read_tokens,
        "data.shuffle_tokens": config.data.shuffle_tokens or _shuffle_tokens(config, read_tokens),
        "model.total_dimensions": config.model.total_dimensions or _total_dimensions(config.model),
        "train.batch_size": batch_size,
        "train.learning_rate": train.learning_rate or turn / math.sqrt(width),
        "train.dead_after_tokens": train.dead_after_tokens or min(dead_after_tokens, max(1, steps // 5) * batch_size),
    }


def _shuffle_tokens(config: ConfigDict, read_tokens: int) -> int:
    """A long stream gets a larger buffer, whose share still fills a pass on each of 64 devices."""
    tokens = max(2**17, 256 * read_tokens)
    if config.data.text:
        tokens = max(tokens, min(config.train.tokens // 256, 2**20))
    return min(tokens, 2**26)


def _total_dimensions(model: ConfigDict) -> int:
    return max(model.k, model.num_blocks * model.block_size // 2) if model.adaptive else 0


def _batch_size(tokens: int, available_tokens: int) -> int:
    """Returns a power of two that grows as the square root of the run's length."""
    size = 2 ** min(13, max(6, round(math.log2(math.sqrt(tokens)))))
    return min(size, 2 ** int(math.log2(min(tokens, available_tokens))))


def _turn_per_step(steps: int, width: int, factor: float) -> float:
    """Returns the peak angle by which a step turns a frame. Long runs and wide, noisy gradients want short steps."""
    return min(0.6, factor * 7 / math.sqrt(steps) * (768 / width) ** 0.25)
