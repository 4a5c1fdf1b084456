"""The middle of GPT-2. Add `data.text` to stream, or `data.path` for a store of the same layer."""

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    config.data.model = "openai-community/gpt2"
    config.data.layer = 6
    config.model.num_blocks = 1024
    config.model.block_size = 16
    config.model.k = 8
    config.train.tokens = 100_000_000
    return config


def get_sweep() -> dict[str, list[int]]:
    return {"model.block_size": [8, 16], "model.k": [4, 8, 16]}
