"""131,072 latents for a model of width 5120. Add `data.path`."""

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("recommended")
    config.data.width = 5120
    config.model.num_blocks = 16384
    config.model.block_size = 8  # the largest that the GPU's kernel for the optimiser takes
    config.model.k = 16
    config.train.tokens = 1_000_000_000
    config.train.batch_size = 4096
    config.eval.tokens = 262_144
    config.checkpoint.every_steps = 5000
    config.log.every_steps = 100
    return config
