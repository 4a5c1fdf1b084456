"""Finds the fields of a config that change what transformers computes, and that the JAX back end does not read."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path
from typing import Any

import transformers

from bsf_jax.errors import BsfError

# Fields that the JAX model reads elsewhere, or that change nothing in a forward pass at inference.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id)|summary_.*|output_.*|architectures|chunk_size_feed_forward|dtype|id2label"
    r"|label2id|initializer_range|is_decoder|max_position_embeddings|n_positions|pretraining_tp|problem_type"
    r"|return_dict|reorder_and_upcast_attn|tie_word_embeddings|transformers_version|use_cache|vocab_size"
    r"|attention_bias|mlp_bias|max_window_layers|use_sliding_window|gradient_checkpointing|model_type"
)
# The files of transformers that load and run every model.
_SHARED_CODE = (
    "modeling_*.py",
    "masking_utils.py",
    "cache_utils.py",
    "utils/generic.py",
    "integrations/*attention*.py",
)
_READ_OF_A_FIELD = re.compile(r'config(?:\.|,\s*")(\w+)')  # config.name, or getattr(config, "name", ...)


class Watched:
    """A config that notes which of its fields are read."""

    def __init__(self, config: Any):
        self._config = config
        self.names = set[str]()

    def __getattr__(self, name: str) -> Any:
        self.names.add(name)
        return getattr(self._config, name)


def check_unread_fields(config: Any, text: Any, read: set[str]) -> None:
    """Raises a `BsfError` that names a field which JAX has not read, if its value may change the computation.

    A field that the config's class declares must have its default. Real configs have other fields too, most of which
    nothing reads. Those count only if the installed transformers reads them, so an option that it gains later does.

    Args:
        config: The whole config.
        text: Its part for the text. Unless the model is multimodal, that is the whole.
        read: The fields of `text` that JAX has read.
    """
    defaults = type(text)()
    for name in sorted(_declared(text) - read):
        if not _HARMLESS.fullmatch(name) and (getattr(text, name) or None) != (getattr(defaults, name) or None):
            raise BsfError(f"{name}={getattr(text, name)!r}")
    if text.to_dict().get("per_layer_config"):
        raise BsfError("per_layer_config")
    model_folder = Path(inspect.getfile(type(text))).parent
    for part in (text, config):
        for name in sorted(vars(part).keys() - _declared(part) - _declared(text) - read):
            value = getattr(part, name)
            if _HARMLESS.fullmatch(name) or _is_as_if_absent(name, value, text):
                continue
            if name in _read_by_transformers(model_folder):
                raise BsfError(f"{name}={value!r}")


def _declared(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _is_as_if_absent(name: str, value: Any, text: Any) -> bool:
    """Returns whether a field that the config's class does not declare says what would hold without it."""
    if name == "is_causal":
        return value is True
    if name == "layer_types" and value:
        return set(value) == {"full_attention"}
    if name == "sliding_window" and value:
        return value >= text.max_position_embeddings
    return value is None


@functools.cache
def _read_by_transformers(model_folder: Path) -> frozenset[str]:
    """Returns the fields that the code of a model names. It reads the source, since running it needs PyTorch."""
    library = Path(transformers.__file__).parent
    paths = [*model_folder.glob("modeling_*.py"), *(path for files in _SHARED_CODE for path in library.glob(files))]
    return frozenset(name for path in paths for name in _READ_OF_A_FIELD.findall(path.read_text("utf-8")))
