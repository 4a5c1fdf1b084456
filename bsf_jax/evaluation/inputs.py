"""The activations that dictionaries are applied to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bsf_jax.analysis import Dictionary
from bsf_jax.config import FIELDS, from_settings, split_paths
from bsf_jax.data.held_out import hold_out, read_held_out
from bsf_jax.data.inputs import open_inputs, open_model, open_stream
from bsf_jax.data.sources import Source, Split, TextSource, open_source, whole
from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization, fit_normalization
from bsf_jax.formats.site import Site

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bsf_jax.lm import LanguageModel

_STATISTICS_TOKENS = 16384
USUAL_CONTEXT = 128


@dataclasses.dataclass(frozen=True)
class Request:
    """With neither `data` nor `text`, it is the data of the run that trained the dictionary."""

    data: Sequence[str] = ()
    text: Sequence[str] = ()
    text_field: str = "text"
    model: str = ""  # where the model lies now, if not where it lay
    backend: str = "auto"
    trust_remote_code: bool = False


def open_requested(dictionaries: Mapping[str, Dictionary], request: Request, tokens: int | None) -> Split:
    """All of the data, or for text its first `tokens`."""
    first = next(iter(dictionaries.values()))
    if request.data:
        split = whole(open_source(request.data))
    elif request.text:
        split = whole(TextSource(open_stream(_section(first.site, request), request.text, tokens or 2**32)))
    else:
        config = _run_config(first, request)
        try:
            split = whole(open_inputs(config, {}).training.source)
        except BsfError as error:
            raise BsfError(f"Cannot open the data that it was trained on: {error} Give --data or --text.") from None
    for name, dictionary in dictionaries.items():
        check_fits(name, dictionary, split.source)
    return split


def open_unseen(dictionaries: Mapping[str, Dictionary], request: Request, tokens: int) -> Split:
    """Of data that a dictionary was trained on, only the part that its run held out."""
    first = next(iter(dictionaries.values()))
    if not (request.data or request.text) and (path := first.config.get("eval", {}).get("path")):
        request = dataclasses.replace(request, data=split_paths(path))
    split = open_requested(dictionaries, request, tokens)
    for name, dictionary in dictionaries.items():
        if _was_trained_on(dictionary, split.source):
            held_out = dictionary.config["eval"]
            if held_out["path"] or not held_out["tokens"]:
                raise BsfError(f"{name} was trained on all of this data. Give other data, with --data or --text.")
            split = max(split, hold_out(split.source, held_out["tokens"])[1], key=lambda each: each.start)
    return split


def check_fits(name: str, dictionary: Dictionary, source: Source) -> None:
    if (width := dictionary.frames.shape[2]) != source.width:
        raise BsfError(f"{name} has width {width}, and the activations have width {source.width}.")
    if dictionary.site and source.site and not dictionary.site.matches(source.site):
        raise BsfError(
            f"{name} reads {dictionary.site.describe()}, and the activations are of {source.site.describe()}."
        )


def shared_mask(dictionaries: Sequence[Dictionary], split: Split) -> Normalization:
    """The strictest of their masks. Imported dictionaries have none, and get the one that training would have used."""
    strictest = min((each.normalization for each in dictionaries), key=lambda each: each.max_norm)
    return strictest if np.isfinite(strictest.max_norm) else fit_to(split)


def fit_to(split: Split) -> Normalization:
    sample = read_held_out(split, _STATISTICS_TOKENS).activations
    return fit_normalization(sample, float(FIELDS["data.max_norm_ratio"].default))


def model_of(site: Site | None, request: Request) -> "LanguageModel":
    model = open_model(_section(site, request))
    found = Site(model.repository.name, model.repository.revision, site.layer if site else 0, 0)
    if site and not site.matches(found):
        raise BsfError(f"The model must be {site.describe()}, and this is {found.describe()}.")
    return model


def _section(site: Site | None, request: Request) -> "ConfigDict":
    """The `data` section of a config that streams from the site."""
    if site is None or not (request.model or site.model):
        raise BsfError(
            "The dictionary does not say which model and layer it reads. "
            "Give --data, or `bsf import` it with --model and --layer."
        )
    is_commit = not request.model and not site.revision.startswith("local-")
    settings = {
        "model": request.model or site.model,
        "revision": site.revision if is_commit else "",
        "layer": site.layer,
    }
    settings |= {"context_length": site.context_length or USUAL_CONTEXT, "text_field": request.text_field}
    settings |= {"backend": request.backend, "trust_remote_code": request.trust_remote_code}
    return from_settings({f"data.{name}": value for name, value in settings.items()}).data


def _run_config(dictionary: Dictionary, request: Request) -> "ConfigDict":
    if "data" not in dictionary.config:
        raise BsfError("An imported dictionary has no data of its own. Give --data or --text.")
    settings = {
        f"{part}.{key}": value for part in ("data", "train", "eval") for key, value in dictionary.config[part].items()
    }
    # A file may come from anyone, so it cannot grant trust.
    config = from_settings(settings | {"data.trust_remote_code": request.trust_remote_code})
    if not config.data.path:
        section = _section(dictionary.site, request)
        config.data.model, config.data.revision = section.model, section.revision
    return config


def _was_trained_on(dictionary: Dictionary, source: Source) -> bool:
    """A dictionary of ours that does not say what its data held may have been trained on any."""
    digests = [key for key in ("token_digest", "checksum") if key in dictionary.data]
    return "eval" in dictionary.config and all(dictionary.data[key] == source.identity.get(key) for key in digests)
