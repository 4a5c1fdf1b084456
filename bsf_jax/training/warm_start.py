"""Starts a run from an existing dictionary, ours or imported, which `train.start_from` names."""

import logging
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bsf_jax.analysis import Dictionary, load_dictionary
from bsf_jax.config import RECIPE, flatten, from_settings, with_inherited
from bsf_jax.data.held_out import read_held_out
from bsf_jax.data.sources import Split
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.normalization import Normalization
from bsf_jax.jobs.earlier_releases import with_recipe
from bsf_jax.kinds import KINDS
from bsf_jax.model import class_of
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer

_log = logging.getLogger(__name__)
_TRAINED_AS = {"soft_group_lasso": "group_lasso"}  # for the kinds that can only be imported
_TOKENS_TO_COUNT_ON = 2048


def load_parent(config: ConfigDict) -> Dictionary:
    """Opens the dictionary that a config starts from."""
    try:
        return load_dictionary(config.train.start_from)
    except BsfError as error:
        raise BsfError(f"train.start_from cannot be used. {error}") from None


def settings_of(parent: Dictionary) -> dict[str, Any]:
    """Returns the settings that a warm start inherits. k is 0 where thresholds decide, and no target is known."""
    kind = _TRAINED_AS.get(parent.kind, parent.kind)
    recipe = {}
    for key in RECIPE:
        section, name = key.split(".")
        if name in parent.config.get(section, {}):
            recipe[key] = parent.config[section][name]
    return flatten(from_settings(with_recipe(recipe | {"model.kind": kind}))) | {
        "model.num_blocks": parent.frames.shape[0],
        "model.block_size": parent.frames.shape[1],
        "model.k": parent.k or parent.config.get("model", {}).get("k", 0),
    }


def inherit(config: ConfigDict, parent: Dictionary) -> None:
    """Fills in the settings that the config leaves to the dictionary that it starts from."""
    config.update_from_flattened_dict(with_inherited(config, settings_of(parent)))


def check_fits(config: ConfigDict, parent: Dictionary) -> None:
    """Refuses a config that cannot start from this dictionary."""
    name = config.train.start_from
    for key in ("model.num_blocks", "model.block_size"):
        if config[key] != (needed := settings_of(parent)[key]):
            raise BsfError(f"{key} is {config[key]}, and {name} has {needed}. A warm start cannot change that.")
    if KINDS[config.model.kind].is_tied and parent.encoder is not None:
        raise BsfError(
            f"{name} has an encoder of its own, so it cannot become {config.model.kind}. "
            "To keep its kind, set model.kind=inherited."
        )


def fit_to_data(config: ConfigDict, parent: Dictionary, data: Split) -> None:
    """Checks the dictionary against the new data. If k is still open, sets it to the blocks that a token now uses."""
    name = config.train.start_from
    source = data.source
    if parent.frames.shape[2] != source.width:
        raise BsfError(f"{name} has width {parent.frames.shape[2]}, and the data has width {source.width}.")
    if parent.site and source.site and not parent.site.matches(source.site):
        _log.warning(f"{name} reads {parent.site.describe()}. This run moves it to {source.site.describe()}.")
    if not config.model.k:
        x = read_held_out(data, _TOKENS_TO_COUNT_ON)
        active = (parent.encode(x[parent.keeps(x)]).blocks >= 0).sum(1)
        config.model.k = max(1, round(float(np.median(active)))) if len(active) else 1


def with_parents_data(trained_on: TrainedOn, parent: Dictionary) -> TrainedOn:
    """Adds the hashes of the parent's data, so that `bsf eval` leaves that out too, or says that it cannot."""
    theirs = parent.trained_on
    if theirs and theirs.unit == trained_on.unit:
        hashes = np.union1d(trained_on.hashes, theirs.hashes)
        trained_on = TrainedOn(theirs.unit, hashes, includes_parents=theirs.covers(parent.config, theirs.unit))
    if not trained_on.includes_parents:
        _log.warning("It cannot be checked whether the held-out tokens include training data of train.start_from.")
    return trained_on


def warm_state(trainer: Trainer, parent: Dictionary, normalization: Normalization) -> TrainState:
    """Returns a run's first state, with the parent's weights. `normalization` is that of the new data."""
    # Projections need no conversion. A dictionary with no offset takes the new data's mean as its centre.
    terms = parent.tensors if trainer.sizes.kind.is_tied else _untied_terms(parent, normalization)
    params = class_of(trainer.config.model.kind).parameters_from(terms)
    params["offset"] = normalization.apply(parent.normalization.mean)
    if "encoder" in params:  # the parent's saw the tokens less that offset
        params["bias"] = params["bias"] - params["encoder"] @ params["offset"]
    state = trainer.initial_state(normalization)
    inherited = {name: _replace(old, params[name]) for name, old in state.params.items() if name in params}
    return state._replace(params=state.params | inherited)


def _replace(old: jax.Array, new: np.ndarray) -> jax.Array:
    sharding = old.sharding
    old.delete()  # first, so that the devices never hold both
    return jax.make_array_from_callback(new.shape, sharding, lambda index: new[index].astype(np.float32))


def _untied_terms(parent: Dictionary, normalization: Normalization) -> dict[str, np.ndarray]:
    """Returns the parent's terms for tokens that are scaled in the new way, with an encoder and orthonormal frames."""
    rescaling = normalization.scale / parent.normalization.scale
    terms = {
        "frames": parent.frames,
        "gain": np.ones_like(parent.gain),
        "encoder": parent.encoder_rows * parent.gain[:, None, None],
        "bias": np.zeros(parent.frames.shape[:2]) if parent.bias is None else rescaling * parent.bias,
        "threshold": np.ones_like(parent.gain) if parent.threshold is None else rescaling * parent.threshold,
    }
    return terms if parent.subspaces is parent.frames else _with_orthonormal_frames(terms)


def _with_orthonormal_frames(terms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Moves each decoder's stretch into its encoder, so that an active block adds just what it did."""
    left, lengths, right = np.linalg.svd(terms["frames"], full_matrices=False)
    stretches = (left * lengths[:, None]) @ left.mT
    return terms | {
        "frames": left @ right,
        "encoder": stretches @ terms["encoder"],
        "bias": np.einsum("gij,gj->gi", stretches, terms["bias"]),
        "threshold": terms["threshold"] * np.sqrt((lengths**2).mean(1)),
    }
