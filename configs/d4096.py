"""65,536 latents for a model of width 4096. Add `data.path`."""

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("d5120", {"data.width": 4096, "model.num_blocks": 8192})
