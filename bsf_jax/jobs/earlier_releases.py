"""What the settings of a run from an earlier release mean today. The values here are history, and never change."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import given_keys, with_inherited

# A run records the version that began it. Up to version 2, the recipe was not in the config.
CONFIG_VERSION = 3

_RECIPE = {
    "model.offset": False,
    "init.log_gain": -0.05,
    "init.encoder_norm": 0.25,
    "loss.whitening_share": 0.0,
    "loss.whitening_max_axes": 256,
    "loss.whitening_floor": 0.1,
    "loss.token_weight_power": 0.0,
    "loss.token_weight_floor": 0.05,
    "loss.fade_share": 0.3,
    "loss.fade_end": 1.0,
    "loss.emphasis_power": 0.0,
    "optimizer.rate_factor": 1.0,
    "optimizer.warm_up_share": 0.05,
    "optimizer.momentum_decay": 0.8,
    "optimizer.second_moment_decay": 0.95,
    "optimizer.other_momentum_decay": 0.8,
    "optimizer.other_second_moment_decay": 0.95,
    "optimizer.ordered_rows": False,
    "optimizer.first_row_rate": 1.0,
    "optimizer.encoder_rate": 0.3,
    "optimizer.gain_rate": 0.05,
    "optimizer.bias_rate": 0.2,
    "optimizer.offset_rate": 0.02,
    "optimizer.threshold_rate": 0.02,
    "threshold.slots_per_k": 4,
    "threshold.feedback": 0.1,
    "threshold.edge_width": 0.05,
    "resample.dead_until": 0.8,
    "resample.duplicates_until": 0.0,
    "resample.duplicate_cosine": 0.7,
    "resample.duplicate_checks": 32,
    "resample.min_check_steps": 32,
    "resample.jitter": 0.05,
    "averaging.samples": 0,
    "averaging.step_power": 2.0,
}
_ANCHORED_RECIPE = _RECIPE | {
    "model.offset": True,
    "init.log_gain": 0.0,
    "loss.whitening_share": 0.25,
    "loss.token_weight_power": 0.7,
    "loss.emphasis_power": 1.5,
    "optimizer.rate_factor": 2.2,
    "optimizer.momentum_decay": 0.5,
    "optimizer.second_moment_decay": 0.8,
    "optimizer.ordered_rows": True,
    "optimizer.first_row_rate": 0.7,
    "resample.duplicates_until": 0.6,
    "averaging.samples": 128,
}
# Its checkpoints hold the whitening's axes, though it never used them.
_ANCHORED_WARM_START = _ANCHORED_RECIPE | {"loss.fade_end": 0.0, "resample.duplicates_until": 0.0}
# In version 1, a warm start took a setting from its dictionary even if the config gave it one of these values.
_IGNORED_IN_VERSION_1 = {
    "model.kind": ("grassmannian", "anchored"),
    "model.num_blocks": (4096,),
    "model.block_size": (4,),
    "model.k": (16,),
}


def with_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns recorded settings, with the recipe that their kind implied if they have none."""
    if "loss.whitening_share" in settings:
        return dict(settings)
    recipe = {"anchored": _ANCHORED_RECIPE, "inherited": {}}.get(settings["model.kind"], _RECIPE)
    if recipe is _ANCHORED_RECIPE and settings.get("train.start_from"):
        recipe = _ANCHORED_WARM_START
    return recipe | dict(settings) | _ignored_growth(settings)


def kept_settings(config: ConfigDict, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the recorded share of growth, unless the config gives one. Its default used to be 0.4."""
    return {key: recorded[key] for key in {"train.growth_share"} - given_keys(config)}


def resumed_settings(config: ConfigDict, recorded: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns what a config means for a run that has begun, so that the command which began the run resumes it."""
    settings = with_inherited(config, recorded) | kept_settings(config, recorded)
    if version == 1 and config.train.start_from:
        settings |= {key: recorded[key] for key, values in _IGNORED_IN_VERSION_1.items() if settings[key] in values}
    if version <= 2:  # any other value was chosen for this run, and is refused as a change
        settings |= {key: recorded[key] for key in _RECIPE if settings[key] in (_RECIPE[key], _ANCHORED_RECIPE[key])}
        settings |= _ignored_growth(settings)
    return settings


def _ignored_growth(settings: Mapping[str, Any]) -> dict[str, float]:
    """Up to version 2, only two kinds grew, and only from a random start."""
    has_grown = settings["model.kind"] in ("grassmannian", "vanilla") and not settings.get("train.start_from")
    return {} if has_grown else {"train.growth_share": 0.0}
