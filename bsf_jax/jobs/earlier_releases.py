"""What the settings of a run from an earlier release mean today. The values here are history."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, SIZES, given_keys, load_config, with_inherited

# A run records the version that began it. Up to version 2, the recipe was not in the config.
CONFIG_VERSION = 3

_RECIPE = {
    "model.offset": False,
    "train.anchored_until": 0.0,
    "init.log_gain": -0.05,
    "init.encoder_norm": 0.25,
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
    "resample.jitter": 0.05,
}
_ANCHORED_RECIPE = _RECIPE | {
    "model.offset": True,
    "init.log_gain": 0.0,
    "loss.emphasis_power": 1.5,
    "optimizer.rate_factor": 2.2,
    "optimizer.momentum_decay": 0.5,
    "optimizer.second_moment_decay": 0.8,
    "optimizer.ordered_rows": True,
    "optimizer.first_row_rate": 0.7,
}
# In version 1, a warm start took a setting from its dictionary even if the config gave it one of these values.
_IGNORED_IN_VERSION_1 = {
    "model.kind": ("grassmannian", "anchored"),
    "model.num_blocks": (4096,),
    "model.block_size": (4,),
    "model.k": (16,),
}


def notice_for(record: Mapping[str, Any]) -> str:
    """Returns what to tell the user of a run that cannot go on exactly as its release would have, or nothing."""
    if record["config_version"] > 2 or record["config"]["model.kind"] != "anchored":
        return ""
    return (
        "This run is from an earlier release. It goes on without whitening, weights on tokens, restarts of duplicates "
        "and a final average of the frames, which this release does not have."
    )


def with_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns recorded settings, with the recipe that their kind implied if they have none."""
    if "train.anchored_until" in settings:
        return dict(settings)
    settings = {key: value for key, value in settings.items() if key in FIELDS}  # less any that were removed
    recipe = {"anchored": _ANCHORED_RECIPE, "inherited": {}}.get(settings["model.kind"], _RECIPE)
    return recipe | settings | _ignored_growth(settings)


def kept_settings(config: ConfigDict, recorded: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns the recorded value of each setting that comes from a default or a shipped config which has changed."""
    given = given_keys(config)
    kept = {"train.growth_share"} - given  # its default used to be 0.4
    if version <= 2:
        recommended = load_config("recommended")
        kept |= set(SIZES) - given
        # Any other value was chosen for this run, and is refused as a change.
        kept |= {key for key in _RECIPE if config[key] in (_RECIPE[key], recommended[key])}
        if recorded["model.kind"] == "anchored" and config.train.anchored_until:  # `recommended` had that kind
            kept |= {"model.kind"} - given
    return {key: recorded[key] for key in kept}


def resumed_settings(config: ConfigDict, recorded: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns what a config means for a run that has begun, so that the command which began the run resumes it."""
    settings = with_inherited(config, recorded) | kept_settings(config, recorded, version)
    if version == 1 and config.train.start_from:
        settings |= {key: recorded[key] for key, values in _IGNORED_IN_VERSION_1.items() if settings[key] in values}
    return settings | (_ignored_growth(settings) if version <= 2 else {})


def _ignored_growth(settings: Mapping[str, Any]) -> dict[str, float]:
    """Up to version 2, only two kinds grew, and only from a random start."""
    has_grown = settings["model.kind"] in ("grassmannian", "vanilla") and not settings.get("train.start_from")
    return {} if has_grown else {"train.growth_share": 0.0}
