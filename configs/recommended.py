"""Anchored blocks, which agree between seeds better than any others that we know. Add the data and the sizes."""

from ml_collections import ConfigDict

from bsf_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.kind = "anchored"
    return config
