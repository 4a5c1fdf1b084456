"""The default: the published model, trained so that its blocks agree between seeds. Add the data and the sizes."""

from ml_collections import ConfigDict

from bsf_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.train.anchored_until = 0.5  # an anchor ties its block to one feature
    config.init.log_gain = 0.0
    config.loss.emphasis_power = 1.5  # later rows learn what varies within a feature, and not what it happens to meet

    config.optimizer.ordered_rows = True  # the anchor must find the block's main axis
    config.optimizer.first_row_rate = 0.7
    # Long steps with a short memory let a block leave a poor start.
    config.optimizer.rate_factor = 2.2
    config.optimizer.momentum_decay = 0.5
    config.optimizer.second_moment_decay = 0.8
    return config
