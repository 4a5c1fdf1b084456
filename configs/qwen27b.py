"""131,072 latents for the middle of Qwen3.8-27B. Add `data.text` to stream, or `data.path` for a store."""

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("d5120")
    config.data.model = "Qwen/Qwen3.8-27B"
    config.data.layer = 31
    config.data.context_length = 1024
    config.train.batch_size = 16384  # 64 devices then spend longer on the model than on exchanging gradients
    return config
