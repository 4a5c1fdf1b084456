"""The middle of GPT-2. Add `data.text` to stream, or `data.path` for a store of the same layer."""

from ml_collections import ConfigDict

from bsf_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.model = "openai-community/gpt2"
    config.data.layer = 6
    config.model.num_blocks = 4096
    config.model.block_size = 4
    config.model.k = 16
    config.train.tokens = 100_000_000
    return config


def get_sweep() -> dict[str, list[int]]:
    return {"model.block_size": [2, 4], "model.k": [8, 16, 32]}
