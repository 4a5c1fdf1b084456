"""32,768 latents for a model of width 2048. Add `data.path`."""

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("d5120", {"data.width": 2048, "model.num_blocks": 4096})
