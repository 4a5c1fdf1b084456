"""Anchored blocks, which agree between seeds better than any others that we know. Add the data and the sizes."""

from ml_collections import ConfigDict

from bsf_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.kind = "anchored"
    config.model.offset = True  # the mean of a run's first batches differs with the seed
    config.init.log_gain = 0.0

    config.loss.whitening_share = 0.25  # otherwise many blocks spend rows on the few largest principal axes
    config.loss.token_weight_power = 0.7  # which badly reconstructed tokens a block tries to fit is largely chance
    config.loss.emphasis_power = 1.5  # later rows learn what varies within a feature, and not what it happens to meet

    config.optimizer.ordered_rows = True  # the anchor must find the block's main axis
    config.optimizer.first_row_rate = 0.7
    # Long steps with a short memory let a block leave a poor start.
    config.optimizer.rate_factor = 2.2
    config.optimizer.momentum_decay = 0.5
    config.optimizer.second_moment_decay = 0.8

    config.resample.duplicates_until = 0.6  # two blocks on one feature would each hold an arbitrary part of it
    config.averaging.samples = 128  # long steps leave noise, which differs with the seed
    return config
