"""A model's files, in a local folder or on the Hugging Face Hub."""

import errno
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from bsf_jax import downloads
from bsf_jax.errors import BsfError
from bsf_jax.lm.earlier_releases import recorded_commit
from bsf_jax.lm.weights import StoredTensor, tensors_in

_ADAPTER = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_GENERATION = "generation_config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_WEIGHTS = "model*.safetensors"
_SMALL_FILES = [
    *("config.json", "preprocessor_config.json", "chat_template.*", _INDEX, _ADAPTER),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]


class Repository:
    """A model's config, tokenizer and weights. A file of weights is downloaded only when it is first read.

    Attributes:
        branch: The branch, tag or commit that was asked for. Empty for the main branch.
        stands_for: If it is the model of earlier work, or a copy of that, the name, revision and branch of that model.
    """

    stands_for: tuple[str, str, str] | None = None

    def __init__(self, name: str, revision: str | None = None, is_trusted: bool = False):
        self.name = name
        self.branch = revision or ""
        self.is_trusted = is_trusted
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        self._opened = functools.cache(self._open)
        if not self._is_local:
            needed = [*_SMALL_FILES, "*.py"] if is_trusted else _SMALL_FILES
            try:
                self.folder = self._download([*needed, _GENERATION], revision)
            except (BsfError, ConnectionError):
                # With no network, a cache that lacks that file serves for everything but generation.
                self.folder = self._download(needed, revision)
        elif revision:
            raise BsfError(f"{name} is a local folder, so it has no revision {revision!r}.")
        self._check_adapter()
        self.config = self._parse(transformers.AutoConfig, "config")
        self._named_weights: str | None = getattr(self.config, "transformers_weights", None)
        self._weights_pattern = "*.safetensors*" if self._named_weights else _WEIGHTS

    @property
    def adapter_files(self) -> list[Path]:
        """The files of a PEFT adapter that lies beside the weights, which transformers applies. Most have none."""
        return [self.folder / _ADAPTER, self.folder / _ADAPTER_WEIGHTS] if (self.folder / _ADAPTER).exists() else []

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        tokenizer = self._parse(transformers.AutoTokenizer, "tokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
            raise BsfError(f"{self.name} has no tokenizer files.")
        return tokenizer

    @functools.cached_property
    def image_processor(self) -> Any:
        """The image processor of a vision model, from transformers."""
        return self._parse(transformers.AutoImageProcessor, "image processor")

    @functools.cached_property
    def revision(self) -> str:
        """The Hub's commit. For a local folder, a digest of the config and of samples from all over the weights."""
        if not self._is_local:
            return self.folder.name
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in [*sorted(self.with_weights().glob(self._weights_pattern)), *self.adapter_files]:
            with path.open("rb") as file:
                for offset in np.linspace(0, path.stat().st_size, 1024, endpoint=False, dtype=np.int64):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return f"local-{digest.hexdigest()[:16]}"

    @functools.cached_property
    def commit(self) -> str:
        """The Hub's commit, or "" for a local folder that records none. The folder may have been changed since."""
        return recorded_commit(self.folder)

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        """The fields of generation_config.json, or none if the model has no such file."""
        if not self._is_local and not (self.folder / _GENERATION).exists():
            self._download(["config.json", _GENERATION], self.revision)
        return self._json(_GENERATION) if (self.folder / _GENERATION).exists() else {}

    @property
    def tensor_names(self) -> list[str]:
        """The name of every stored tensor."""
        return list(self._files)

    def check_types(self) -> None:
        """Refuses weights that are stored in a quantized type. It needs every file."""
        for file in sorted(set(self._files.values())):
            for name, tensor in self._opened(file).items():
                tensor.check_type(is_weight=name.endswith("weight"))

    def with_weights(self, pattern: str | None = None) -> Path:
        """Downloads the files of weights that match the pattern, or all of them, and returns their folder."""
        pattern = pattern or self._weights_pattern
        folder = self.folder if self._is_local else self._download([pattern], self.revision)
        if not any(folder.glob(pattern)):
            raise BsfError(f"{self.name} has no {pattern}. Weights must be in safetensors format.")
        return folder

    def full_name(self, ending: str) -> str | None:
        """Returns the stored name of the tensor whose name has this ending, or None."""
        return next((name for name in self._files if f".{name}".endswith(f".{ending}")), None)

    def tensor(self, name: str) -> StoredTensor:
        """Finds a tensor, and downloads its file if that is missing."""
        if name not in self._files or name not in self._opened(self._files[name]):
            raise BsfError(f"The weights of {self.name} have no tensor {name}.")
        return self._opened(self._files[name])[name]

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor. Of several sets of weights, it takes the one that transformers takes."""
        name = self._named_weights or _SINGLE
        try:
            if not (self.folder / name).exists():
                self.with_weights(name)
        except BsfError:
            if self._named_weights or not (self.folder / _INDEX).exists():
                raise
            name = _INDEX
        if name.endswith(".index.json"):
            return self._json(name)["weight_map"]
        return dict.fromkeys(self._opened(name), name)

    def _check_adapter(self) -> None:
        if not self.adapter_files:
            return
        if not (self.folder / "config.json").exists():
            raise BsfError(f"{self.name} is only an adapter. Save its model after PEFT's `merge_and_unload`.")
        if not self._is_local:  # by its name, transformers would put the adapter on another repository's weights
            raise BsfError(
                f"{self.name} has both a model and an adapter, which may already be merged into it. "
                f"Download it to a folder, and delete {_ADAPTER} there if it is."
            )
        if not (self.folder / _ADAPTER_WEIGHTS).exists():
            raise BsfError(f"{self.name} has {_ADAPTER}, but no {_ADAPTER_WEIGHTS}.")

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        return downloads.download(self.name, patterns, revision, f"The model {self.name} is not a local folder")

    def _open(self, file: str) -> dict[str, StoredTensor]:
        return tensors_in((self.folder if (self.folder / file).exists() else self.with_weights(file)) / file)

    def _json(self, file: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / file).read_bytes())
        except ValueError as error:
            raise BsfError(f"{self.folder / file} is not valid JSON: {error}") from None

    def _parse(self, auto_class: Any, part: str) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.is_trusted)
        except (OSError, ValueError, ImportError) as error:
            if is_passing(error):
                raise
            if "trust_remote_code" in str(error):
                raise BsfError(
                    f"{self.name} needs code from its own repository. If you trust that code, "
                    "give --trust-remote-code, or set data.trust_remote_code."
                ) from None
            raise BsfError(f"Cannot read the {part} of {self.name}: {str(error).strip().splitlines()[0]}") from None


def is_passing(error: Exception) -> bool:
    """Returns whether an error is a failed read, which may pass. transformers raises `OSError` for bad files too."""
    return isinstance(error, OSError) and error.errno not in (None, errno.ENOENT)
