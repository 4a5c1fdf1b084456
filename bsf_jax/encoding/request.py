"""Opens the activations and the model that a command applies dictionaries to, and checks that they fit."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt64

from bsf_jax.analysis import Dictionary
from bsf_jax.config import FIELDS, MAX_TOKENS, from_settings, split_paths
from bsf_jax.corpus.hashes import ALL_TRAINED_ON, NOTHING, TRAINED_ON
from bsf_jax.data.array_sites import at_site
from bsf_jax.data.held_out import read_held_out
from bsf_jax.data.inputs import is_same_data, located, open_stream, open_training_source, training_part
from bsf_jax.data.models import open_model, site_of
from bsf_jax.data.sources import Source, Split, open_source, whole
from bsf_jax.data.trained_on import hashes_of, known_hashes, unseen_part
from bsf_jax.errors import BsfError
from bsf_jax.exchange.model_names import check_owner
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.normalization import STATISTICS_TOKENS, Normalization, fit_normalization
from bsf_jax.formats.site import Delimiters, Site, unknown_site
from bsf_jax.jobs.workdir import folders_of_run

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bsf_jax.lm import LanguageModel

_log = logging.getLogger(__name__)
USUAL_CONTEXT = 128  # for a dictionary that does not record its context length
_DIFFERENT = "The two differ in their commit, their weights, their config or their tokenizer."


@dataclasses.dataclass(frozen=True)
class Request:
    """Which activations to apply a dictionary to. With neither `data` nor `text`, those of its own run.

    Attributes:
        data: A store, or files of arrays.
        text: Files of text, to run through the dictionary's model.
        text_field: The field of a record that holds its text.
        model: The model's name or folder, if it is not where the dictionary says.
        backend: `auto`, `jax` or `torch`.
        trust_remote_code: Whether code from the model's repository may run.
        dictionary: The dictionary's path. Relative paths in its config start from where its run was started.
    """

    data: Sequence[str] = ()
    text: Sequence[str] = ()
    text_field: str = "text"
    model: str = ""
    backend: str = "auto"
    trust_remote_code: bool = False
    dictionary: str = ""

    def for_run_of(self, dictionary: str) -> "Request":
        """Returns the same request, for the dictionary at this path."""
        return dataclasses.replace(self, dictionary=dictionary)


def open_requested(dictionaries: Mapping[str, Dictionary], request: Request, tokens: int | None) -> Split:
    """Opens all of the data, or for text a sample of `tokens`."""
    return whole(_open(dictionaries, request, tokens or MAX_TOKENS, NOTHING))


def open_unseen(dictionaries: Mapping[str, Dictionary], request: Request, tokens: int) -> tuple[Split, list[str]]:
    """Opens the part of the data that no dictionary was trained on. Also names those for which it cannot tell."""
    first_name, first = next(iter(dictionaries.items()))
    if not (request.data or request.text) and (path := first.config.get("eval", {}).get("path")):
        folders = folders_of_run(first_name)
        request = dataclasses.replace(request, data=[located(each, folders) for each in split_paths(path)])
    source = None if request.text else _open(dictionaries, request, tokens, NOTHING)
    known = {
        name: dictionary.trained_on or _recover(name, dictionary, request, source)
        for name, dictionary in dictionaries.items()
    }
    if not (request.data or request.text or known[first_name]):
        raise BsfError(
            f"{first_name} does not record which documents it was trained on, and its data has changed since. "
            "Give other data, with --data or --text."
        )
    trained_on = [each for each in known.values() if each]
    source = source or _open(dictionaries, request, tokens, known_hashes(trained_on, "document"))
    source.report_omissions()
    unseen = unseen_part(whole(source), trained_on, TRAINED_ON)
    if not unseen.tokens:
        raise BsfError(ALL_TRAINED_ON)
    unit = source.unit
    unchecked = [name for name, each in known.items() if not (each and each.covers(dictionaries[name].config, unit))]
    if unchecked:
        _log.warning(f"It cannot be checked whether these tokens include training data of {', '.join(unchecked)}.")
    return unseen, unchecked


def _check_fits(name: str, dictionary: Dictionary, source: Source) -> None:
    """Raises a `BsfError` unless the activations have the dictionary's width and site."""
    if (width := dictionary.frames.shape[2]) != source.width:
        raise BsfError(f"{name} has width {width}, and the activations have width {source.width}.")
    if source.site and not dictionary.site:
        raise unknown_site(name)
    if dictionary.site and source.site and not dictionary.site.matches(source.site):
        message = f"{name} reads {dictionary.site.describe()}, and the activations are of {source.site.describe()}."
        if dictionary.site.place == source.site.place:
            message += f" {_DIFFERENT}"
        raise BsfError(message)


def shared_mask(dictionaries: Sequence[Dictionary], split: Split) -> Normalization:
    """Returns the strictest of their masks. If none has one, as for imports, it fits the one training would use."""
    strictest = min((each.normalization for each in dictionaries), key=lambda each: each.max_norm)
    return strictest if np.isfinite(strictest.max_norm) else fit_to(split)


def fit_to(split: Split) -> Normalization:
    """Fits a mean, a scale and a mask to a sample of the split, as training does by default."""
    sample = read_held_out(split, STATISTICS_TOKENS)
    return fit_normalization(sample, float(FIELDS["data.max_norm_ratio"].default))


def model_of(site: Site | None, request: Request) -> "LanguageModel":
    """Opens the model that a dictionary reads, and refuses any other."""
    model = open_model(_data_config(site, request), site)
    check_model(site, model)
    return model


def check_model(site: Site | None, model: "LanguageModel") -> None:
    """Raises a `BsfError` unless this is the model that a dictionary reads."""
    if site is None:
        raise unknown_site()
    model.check_site(site.layer, 1)
    found = site_of(model, site.layer, 0, site.kind)
    if not site.matches(found):
        raise BsfError(f"The model must be {site.describe()}, and this is {found.describe()}. {_DIFFERENT}")


def _open(
    dictionaries: Mapping[str, Dictionary], request: Request, tokens: int, trained_on: UInt64[np.ndarray, " n"]
) -> Source:
    first = next(iter(dictionaries.values()))
    if request.data:
        source = _open_data(request, first.site)
    elif request.text:
        _warn_of_other_windows(dictionaries)
        source = open_stream(_data_config(first.site, request), request.text, tokens, trained_on, first.site)
    elif "data" not in first.config:
        raise BsfError("An imported or shared dictionary does not record its data. Give --data or --text.")
    else:
        try:
            source = _own_data(first, request)
        except BsfError as error:
            raise BsfError(f"Cannot open the data that it was trained on: {error} Give --data or --text.") from None
    for name, dictionary in dictionaries.items():
        _check_fits(name, dictionary, source)
    return source


def _warn_of_other_windows(dictionaries: Mapping[str, Dictionary]) -> None:
    """Dictionaries are compared on the same activations, so all get the windows of the first."""
    sites = [each.site for each in dictionaries.values() if each.site]
    lengths = {site.context_length or USUAL_CONTEXT for site in sites}
    recorded = {site.delimiters for site in sites if isinstance(site.delimiters, Delimiters)}
    if len(lengths) > 1 or len(recorded) > 1:
        first = next(iter(dictionaries))
        _log.warning(f"The dictionaries differ in their context length or delimiters. All are given those of {first}.")


def _open_data(request: Request, site: Site | None) -> Source:
    """Opens a store or arrays. Token ids in arrays are taken to be those of the dictionary's model."""
    source = open_source(request.data)
    if not (site and source.arrays and (source.arrays.place or source.arrays.has_token_ids)):
        return source
    data = _data_config(site, request) if site.model or request.model else from_settings({}).data
    return at_site(source, site, data)


def _recover(name: str, dictionary: Dictionary, request: Request, at_hand: Source | None) -> TrainedOn | None:
    """Works out what a dictionary of the first release was trained on, if its run's data is still as it was."""
    if "data" not in dictionary.config:
        return None
    request = request.for_run_of(name)
    # The text that was asked for may be the run's own, in a new place.
    openers = [lambda: at_hand, lambda: _own_data(dictionary, request)]
    if request.text and dictionary.config["data"].get("text"):
        openers.append(lambda: _own_data(dictionary, request, request.text))
    for opener in openers:
        with contextlib.suppress(BsfError, PermissionError):
            if (source := opener()) and is_same_data(dictionary.data, source):
                return hashes_of(training_part(_run_config(dictionary), dictionary.data, source))
    return None


def _own_data(dictionary: Dictionary, request: Request, moved_text: Sequence[str] = ()) -> Source:
    """Opens the data of the run that trained the dictionary. `moved_text` says where its text lies now."""
    config = _run_config(dictionary)
    # A file may come from anyone, so it cannot grant trust.
    config.data.trust_remote_code = request.trust_remote_code
    if config.data.model and dictionary.site:
        section = _data_config(dictionary.site, request)
        config.data.update({name: section[name] for name in ("model", "revision", "dtype")})
    if request.backend != "auto":
        config.data.backend = request.backend
    if moved_text:
        config.data.text = ",".join(moved_text)
    return open_training_source(config, {"data": dictionary.data, "folders": folders_of_run(request.dictionary)})


def _data_config(site: Site | None, request: Request) -> "ConfigDict":
    """Returns the `data` section of a config that streams from the site."""
    if site is None:
        raise unknown_site()
    if not (request.model or site.model):
        raise BsfError("The dictionary does not say which model it reads. Give --model.")
    if not request.model:
        check_owner(site)
    model = request.model or (located(site.model, folders_of_run(request.dictionary)) if site.is_local else site.model)
    is_commit = not request.model and not site.is_local
    settings = {
        "model": model,
        "revision": site.revision if is_commit else "",
        "layer": site.layer,
        "site": site.kind,
        "dtype": site.compute_dtype,
        "context_length": site.context_length or USUAL_CONTEXT,
        "text_field": request.text_field,
        "backend": request.backend,
        "trust_remote_code": request.trust_remote_code,
    }
    return from_settings({f"data.{name}": value for name, value in settings.items()}).data


def _run_config(dictionary: Dictionary) -> "ConfigDict":
    parts = ("data", "train", "eval")
    return from_settings({f"{part}.{key}": value for part in parts for key, value in dictionary.config[part].items()})
