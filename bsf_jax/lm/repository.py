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
from bsf_jax.lm.commits import recorded_commit
from bsf_jax.lm.weights import WeightsFile

_GENERATION = "generation_config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_WEIGHTS = "model*.safetensors"
_SMALL_FILES = [
    *("config.json", "preprocessor_config.json", "chat_template.*", _INDEX),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]


class Repository:
    """A model's config, tokenizer and weights. A file of weights is downloaded only when it is first read."""

    def __init__(self, name: str, revision: str | None = None, is_trusted: bool = False):
        self.name = name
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
        self.config = self._parse(transformers.AutoConfig, "config")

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
    def opening_token(self) -> int:
        """BOS, or what stands in for it. It takes the attention sink of position 0 off the text."""
        for name in ("bos_token_id", "cls_token_id", "eos_token_id"):
            if (token_id := getattr(self.tokenizer, name, None)) is not None:
                return token_id
        raise BsfError("The tokenizer has neither a BOS nor an EOS token to open a window with.")

    @functools.cached_property
    def revision(self) -> str:
        """The Hub's commit. For a local folder, a digest of the config and of samples from all over the weights."""
        if not self._is_local:
            return self.folder.name
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in sorted(self.with_weights().glob(_WEIGHTS)):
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
            self._opened(file).check_types()

    def with_weights(self, pattern: str = _WEIGHTS) -> Path:
        """Downloads the files of weights that match the pattern, and returns their folder."""
        folder = self.folder if self._is_local else self._download([pattern], self.revision)
        if not any(folder.glob(pattern)):
            raise BsfError(f"{self.name} has no {pattern}. Weights must be in safetensors format.")
        return folder

    def full_name(self, ending: str) -> str | None:
        """Returns the stored name of the tensor whose name has this ending, or None."""
        return next((name for name in self._files if f".{name}".endswith(f".{ending}")), None)

    def tensor(self, name: str) -> np.ndarray:
        """Reads a tensor in its stored type, which must be a float of 16 bits or more."""
        if name not in self._files:
            raise BsfError(f"The weights of {self.name} have no tensor {name}.")
        return self._opened(self._files[name]).tensor(name)

    def samples(self, name: str, every_row: bool = False) -> np.ndarray:
        """Reads some of a tensor's values, as `WeightsFile.samples` does."""
        return self._opened(self._files[name]).samples(name, every_row)

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if (self.folder / _INDEX).exists():
            return self._json(_INDEX)["weight_map"]
        return dict.fromkeys(self._opened(_SINGLE).entries, _SINGLE)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        return downloads.download(self.name, patterns, revision, f"The model {self.name} is not a local folder")

    def _open(self, file: str) -> WeightsFile:
        return WeightsFile((self.folder if (self.folder / file).exists() else self.with_weights(file)) / file)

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
