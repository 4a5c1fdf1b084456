"""A model's files, in a local folder or on the Hugging Face Hub."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors
import transformers

from bsf_jax.errors import BsfError

_INDEX, _SINGLE, _WEIGHTS = "model.safetensors.index.json", "model.safetensors", "model*.safetensors"
_SMALL_FILES = [
    *("config.json", "preprocessor_config.json", "chat_template.*", _INDEX),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]


class Repository:
    """Fetches the config at once and each file of weights on first use, so later layers are never downloaded."""

    def __init__(self, name: str, revision: str | None = None, is_trusted: bool = False):
        self.name, self.is_trusted = name, is_trusted
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        self._opened = functools.cache(self._open)
        if not self._is_local:
            self.folder = self._download(_SMALL_FILES + ["*.py"] * is_trusted, revision)
        elif revision:
            raise BsfError(f"{name} is a local folder, so it has no revision {revision!r}.")
        self.config = self._parse(transformers.AutoConfig, "config")

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._parse(transformers.AutoTokenizer, "tokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
            raise BsfError(f"{self.name} has no tokenizer files.")
        return tokenizer

    @functools.cached_property
    def image_processor(self) -> Any:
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

    def with_weights(self, pattern: str = _WEIGHTS) -> Path:
        """The folder, once it holds these files."""
        folder = self.folder if self._is_local else self._download([pattern], self.revision)
        if not any(folder.glob(pattern)):
            raise BsfError(f"{self.name} has no {pattern}. Weights must be in safetensors format.")
        return folder

    def full_name(self, ending: str) -> str | None:
        return next((name for name in self._files if f".{name}".endswith(f".{ending}")), None)

    def tensor(self, name: str) -> np.ndarray:
        if name not in self._files:
            raise BsfError(f"The weights of {self.name} have no tensor {name}.")
        return self._opened(self._files[name]).get_tensor(name)

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if (self.folder / _INDEX).exists():
            return json.loads((self.folder / _INDEX).read_bytes())["weight_map"]
        return dict.fromkeys(self._opened(_SINGLE).keys(), _SINGLE)

    def _open(self, file: str) -> Any:
        path = (self.folder if (self.folder / file).exists() else self.with_weights(file)) / file
        try:
            return safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise BsfError(f"{path} is truncated or damaged: {error}") from None

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise BsfError(
                f"The model {self.name} is no local folder, and the Hub did not supply it: {cause}"
            ) from None

    def _parse(self, auto_class: Any, part: str) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.is_trusted)
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error):
                raise BsfError(
                    f"{self.name} needs code from its own repository. If you trust that code, "
                    "give --trust-remote-code, or set data.trust_remote_code."
                ) from None
            raise BsfError(f"Cannot read the {part} of {self.name}: {str(error).strip().splitlines()[0]}") from None
