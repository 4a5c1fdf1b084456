"""Opens the data that a config names."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from bsf_jax.config import split_paths
from bsf_jax.data.held_out import HeldOut, check_separate, hold_out, read_held_out
from bsf_jax.data.sources import ArraySource, Source, Split, TextSource, open_source, whole
from bsf_jax.errors import BsfError

if TYPE_CHECKING:
    from bsf_jax.data.stream import Stream
    from bsf_jax.lm import LanguageModel

_DOCUMENT_SLACK = 2**14  # whole documents are held out, so they may take more than eval.tokens


@dataclasses.dataclass
class Inputs:
    training: Split
    evaluation: Split | None
    eval_tokens: int

    @property
    def sources(self) -> dict[str, Source]:
        sources = {"data": self.training.source}
        if self.evaluation and self.evaluation.source is not self.training.source:
            sources["eval"] = self.evaluation.source
        return sources

    def identity(self) -> dict[str, Any]:
        return {
            f"{role} {key}": value for role, source in self.sources.items() for key, value in source.identity.items()
        }

    def checksums(self) -> dict[str, int]:
        arrays = [source for source in self.sources.values() if isinstance(source, ArraySource)]
        return {stamp: checksum for source in arrays for stamp, checksum in source.checksums.items()}

    @functools.cached_property
    def held_out(self) -> HeldOut | None:
        return read_held_out(self.evaluation, self.eval_tokens) if self.evaluation else None


def open_inputs(config: ConfigDict, known_checksums: Mapping[str, int]) -> Inputs:
    source = open_source(split_paths(config.data.path), known_checksums) if config.data.path else _stream(config)
    _check_site(config, source)
    if not config.eval.tokens:
        return Inputs(whole(source), None, 0)
    if config.eval.path:
        other = open_source(split_paths(config.eval.path), known_checksums)
        check_separate(source, other)
        return Inputs(whole(source), whole(other), config.eval.tokens)
    return Inputs(*hold_out(source, config.eval.tokens), config.eval.tokens)


def open_model(data: ConfigDict) -> "LanguageModel":
    # transformers takes seconds to import, which runs from disk need not wait for.
    from bsf_jax import lm

    return lm.load(data.model, data.revision or None, data.dtype, data.backend, data.trust_remote_code)


def open_stream(data: ConfigDict, inputs: Sequence[str], tokens: int) -> "Stream":
    """`data` is that section of a config, and `inputs` are its text or its images."""
    from bsf_jax.data.images import ImageStream
    from bsf_jax.data.stream import TextStream

    if data.images:
        return ImageStream(open_model(data), data.layer, inputs, tokens)
    return TextStream(open_model(data), data.layer, inputs, tokens, data.context_length, data.text_field)


def _stream(config: ConfigDict) -> Source:
    data = config.data
    held_out = config.eval.tokens + _DOCUMENT_SLACK if config.eval.tokens and not config.eval.path else 0
    return TextSource(open_stream(data, split_paths(data.text or data.images), config.train.tokens + held_out))


def _check_site(config: ConfigDict, source: Source) -> None:
    if config.data.width not in (0, source.width):
        raise BsfError(f"data.width is {config.data.width}, but the data has width {source.width}.")
    for name, unset in (("model", ""), ("layer", -1)):
        if source.site and config.data[name] not in (unset, getattr(source.site, name)):
            raise BsfError(
                f"data.{name} is {config.data[name]}, but the store is of {name} {getattr(source.site, name)}."
            )
