"""Every field at its default. `bsf train --help` says what each means."""

from ml_collections import ConfigDict

from bsf_jax.config import default_config


def get_config() -> ConfigDict:
    return default_config()
