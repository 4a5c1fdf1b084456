"""Opens the data that a config names."""

import dataclasses
import functools
import glob
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import UInt64
from ml_collections import ConfigDict

from bsf_jax.config import MAX_TOKENS, split_paths
from bsf_jax.corpus.hashes import NOTHING
from bsf_jax.data.array_sites import at_site, declared_site
from bsf_jax.data.earlier_releases import unrecorded_training_part
from bsf_jax.data.held_out import check_separate, hold_out, read_held_out, rest_of
from bsf_jax.data.models import open_model
from bsf_jax.data.sources import BY_HASH, Rows, Source, Split, open_source, whole
from bsf_jax.data.trained_on import hashes_of, unseen_part
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.site import Site

if TYPE_CHECKING:
    from bsf_jax.data.stream import Stream

_DOCUMENT_SLACK = 2**14  # whole documents are held out, so they may take more than eval.tokens


@dataclasses.dataclass
class Inputs:
    """A run's data: the part that it trains on, and the part that it is evaluated on, if any."""

    training: Split
    evaluation: Split | None
    eval_tokens: int

    @property
    def source(self) -> Source:
        """The source of the training part."""
        return self.training.source

    @property
    def sources(self) -> dict[str, Source]:
        """The sources, under `data`, and under `eval` if the evaluation has one of its own."""
        sources = {"data": self.source}
        if self.evaluation and self.evaluation.source is not self.source:
            sources["eval"] = self.evaluation.source
        return sources

    def identity(self) -> dict[str, Any]:
        """Returns what must be equal on every host, and when the run resumes."""
        return {
            f"{role} {key}": value for role, source in self.sources.items() for key, value in source.identity.items()
        }

    def checksums(self) -> dict[str, int]:
        """Returns the checksums of any files of arrays. With them, a later start need not read those again."""
        return {stamp: checksum for source in self.sources.values() for stamp, checksum in source.checksums.items()}

    def at(self, layer: int, site: str) -> "Inputs":
        """Returns the same parts of the same tokens, at another place."""
        source = self.source.at(layer, site)
        evaluation = self.evaluation
        if other := self.sources.get("eval"):
            check_separate(source, other)
        elif evaluation:
            evaluation = evaluation._replace(source=source)
        return Inputs(self.training._replace(source=source), evaluation, self.eval_tokens)

    @functools.cached_property
    def held_out(self) -> Rows | None:
        """The sample that the run is evaluated on."""
        return read_held_out(self.evaluation, self.eval_tokens) if self.evaluation else None

    @functools.cached_property
    def trained_on(self) -> TrainedOn:
        """The hashes of the training data. Every host must ask for them at the same point."""
        return hashes_of(self.training)

    def leave_out_copies(self, trained_on: TrainedOn) -> None:
        """Drops from the evaluation whatever is in the training part too, such as a second copy of an array."""
        if self.evaluation:
            self.evaluation = unseen_part(self.evaluation, [trained_on], "the held-out part repeats training data")
            if not self.evaluation.tokens:
                raise BsfError(
                    "All of the data to evaluate on is in the training data too. Set eval.path to other data."
                )


def open_inputs(config: ConfigDict, earlier: Mapping[str, Any], parent_data: Mapping[str, Any] | None = None) -> Inputs:
    """Opens a run's data, and splits it. `earlier` is `Workdir.earlier`, or empty for a run that has not begun.

    If the data is as it was, the sample and the split are those of the run's first start, whatever release made it.
    `parent_data` is what a warm start's dictionary recorded of its data.
    """
    before = earlier.get("data", {})
    source = open_training_source(config, earlier)
    source.report_omissions()
    if not config.eval.tokens:
        return Inputs(whole(source), None, 0)
    if config.eval.path:
        other = open_source(_paths(config.eval.path, earlier), earlier.get("checksums"))
        if source.arrays:
            other = at_site(other, source.site, config.data)
        check_separate(source, other)
        return Inputs(whole(source), whole(other), config.eval.tokens)
    if is_same_data(before, source):
        training = training_part(config, before, source)
        return Inputs(training, rest_of(training), config.eval.tokens)
    # On its parent's data, a warm start can be judged only on what the parent held out.
    parent_data = parent_data or {}
    by_hash = not is_same_data(parent_data, source) or BY_HASH in parent_data.get("training_chunks", ())
    return Inputs(*hold_out(source, config.eval.tokens, by_hash), config.eval.tokens)


def open_training_source(config: ConfigDict, earlier: Mapping[str, Any]) -> Source:
    """Opens the store, the arrays or the stream that a config names."""
    data = config.data
    before = earlier.get("data", {})
    earlier_site = Site.from_header(before) if "layer" in before else None
    if data.path:
        source = open_source(_paths(data.path, earlier), earlier.get("checksums"))
        # A run whose arrays had no site when it began goes on without one.
        if source.arrays and (earlier_site or not before):
            source = at_site(source, declared_site(source.arrays, data, earlier_site), data)
        _check_site(data, source)
    else:
        held_out = config.eval.tokens + _DOCUMENT_SLACK if config.eval.tokens and not config.eval.path else 0
        # With reuse, the model runs on only some of the sample's windows. They then come from more documents.
        tokens = min(config.train.tokens + held_out, MAX_TOKENS)
        source = open_stream(data, _paths(data.text or data.images, earlier), tokens, earlier=earlier_site)
    if data.width not in (0, source.width):
        raise BsfError(f"data.width is {data.width}, but the data has width {source.width}.")
    return source.resuming(before)


def is_same_data(before: Mapping[str, Any], source: Source) -> bool:
    """Returns whether the source has the chunks of a run's data. `before` is what the run recorded of that."""
    keys = [key for key in ("token_digest", "checksum", "context_length") if key in before]
    return bool(keys) and all(before[key] == source.identity.get(key) for key in keys)


def training_part(config: ConfigDict, before: Mapping[str, Any], source: Source) -> Split:
    """Returns the part of a run's own data that it trains on."""
    if "training_chunks" in before:
        return Split.from_record(source, before["training_chunks"])
    return unrecorded_training_part(config, source)


def located(path: str, folders: Sequence[str]) -> str:
    """Returns a relative path or glob as seen from the first of `folders` that has it. "" is the current folder."""
    parts = Path(path).parts
    before_any_glob = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    for folder in folders:
        # Only the start of a glob is matched, since all of it may take long.
        if parts and not before_any_glob:
            is_there = any(Path(folder).glob(parts[0].replace("**", "*")))
        else:
            is_there = os.path.lexists(Path(folder, *before_any_glob))
        if is_there:
            return str(Path(folder, path)) if folder else path
    return path


def open_stream(
    data: ConfigDict,
    inputs: Sequence[str],
    tokens: int,
    trained_on: UInt64[np.ndarray, " n"] = NOTHING,
    earlier: Site | None = None,
) -> "Stream":
    """Opens a model, and a sample of up to `tokens` tokens to run through it.

    Args:
        data: The `data` section of a config, or flags with the same names.
        inputs: Its files of text or images.
        tokens: The most tokens to take.
        trained_on: The sorted hashes of documents to skip.
        earlier: The site of the work that this goes on with. See `open_model`.
    """
    from bsf_jax.data.images import ImageStream
    from bsf_jax.data.rounding import in_accurate_type
    from bsf_jax.data.stream import TextStream

    model = open_model(data, earlier)
    stream: Stream
    if data.images:
        stream = ImageStream(model, data.layer, inputs, tokens, data.site)
    else:
        stream = TextStream(
            model,
            data.layer,
            inputs,
            tokens,
            context_length=data.context_length,
            text_field=data.text_field,
            trained_on=trained_on,
            site=data.site,
            delimiters=earlier.delimiters if earlier else None,
        )
    is_type_free = data.dtype == "auto" and (not earlier or earlier.compute_dtype == "auto")
    return in_accurate_type(stream, data.max_rounding_noise) if is_type_free else stream


def _paths(setting: str, earlier: Mapping[str, Any]) -> list[str]:
    return [located(path, earlier.get("folders", ())) for path in split_paths(setting)]


def _check_site(data: ConfigDict, source: Source) -> None:
    """Refuses saved activations of another site than the config says."""
    if not (site := source.site):
        return
    what = "the arrays are" if source.arrays else "the store is"
    if data.layer not in (-1, site.layer):
        raise BsfError(f"data.layer is {data.layer}, but {what} of layer {site.layer}.")
    if data.site not in ("residual", site.kind):  # the default says nothing
        raise BsfError(f"data.site is {data.site}, but {what} of the {site.kind} site.")
    # A folder's name does not say which model it holds.
    are_hub_names = not site.is_local and not Path(data.model).expanduser().is_dir()
    if data.model not in ("", site.model) and are_hub_names:
        raise BsfError(f"data.model is {data.model}, but {what} of model {site.model}.")
