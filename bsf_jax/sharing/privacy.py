"""Decides what of a dictionary's record may be published. Only what is known to be harmless is kept."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from bsf_jax.config import FIELDS, RECIPE_SECTIONS
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import Site, unknown_site

_log = logging.getLogger(__name__)
# The other sections of a config are about files, machines and accounts.
_METHOD_SECTIONS = ("model", "train", *RECIPE_SECTIONS)


def public_copy(dictionary: DictionaryRecord, model: str | None, keep_training_hashes: bool) -> DictionaryRecord:
    """Returns the same dictionary, with no local path and nothing that identifies its training data.

    Args:
        dictionary: A dictionary that was trained here, or imported.
        model: The Hub's name for its language model, in place of the one that it records.
        keep_training_hashes: Keep the hashes of its training documents.
    """
    if model and not dictionary.site:
        raise unknown_site("--model is not enough: the dictionary")
    if model and not is_hub_name(model):
        raise BsfError(f"--model must be a name on the Hub, such as openai-community/gpt2, not {model}.")
    return dataclasses.replace(
        dictionary,
        site=_public_site(dictionary.site, model) if dictionary.site else None,
        config=_public_config(dictionary.config),
        metrics={name: value for name, value in dictionary.metrics.items() if _is_numeric(value)},
        data={},
        trained_on=dictionary.trained_on if keep_training_hashes else None,
    )


def is_hub_name(name: str) -> bool:
    """Returns whether a model's name has the Hub's form, `owner/name` or `name`, and is no path on this machine."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.lexists(name)


def _public_site(site: Site, model: str | None) -> Site:
    """Returns the site with its model named as on the Hub, or else not named."""
    if model and (site.is_local or model != site.model):
        return dataclasses.replace(site, model=model, revision="")
    if site.is_local or not is_hub_name(site.model):
        _log.warning("The files will not name the language model, whose name on the Hub is unknown. --model gives it.")
        return dataclasses.replace(site, model="")  # its revision is a digest of the weights, by which a copy is known
    return site


def _public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of the method: numbers, and words from a fixed list. Any other text may be a path."""
    public = {"seed": config["seed"]} if _is_numeric(config.get("seed")) else {}
    for section in _METHOD_SECTIONS:
        for name, value in config.get(section, {}).items():
            field = FIELDS.get(f"{section}.{name}")
            if _is_numeric(value) or (field and value in field.choices):
                public.setdefault(section, {})[name] = value
    if config.get("train", {}).get("start_from"):
        public.setdefault("train", {})["start_from"] = "another dictionary"
    return public


def _is_numeric(value: object) -> bool:
    """Returns whether the value is a number, a truth value, or a list of those."""
    if isinstance(value, list):
        return all(_is_numeric(each) for each in value)
    return isinstance(value, int | float)
