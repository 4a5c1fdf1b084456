"""A model's files, in a local folder or on the Hugging Face Hub."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors
import transformers

from bsf_jax.errors import BsfError

_SMALL_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"]
_WEIGHTS = "model*.safetensors"


class Repository:
    """Fetches the config at once and the weights on first use, so that a bad request fails before a long download."""

    def __init__(self, name: str, revision: str | None = None):
        self.name = name
        self.folder = Path(name).expanduser()
        self._is_local = self.folder.is_dir()
        if not self._is_local:
            self.folder = self._download(_SMALL_FILES, revision)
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
    def revision(self) -> str:
        """The Hub's commit. For a local folder, a digest of the config and of samples from all over the weights."""
        if not self._is_local:
            return self.folder.name
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in self._weight_files:
            with path.open("rb") as file:
                for offset in np.linspace(0, path.stat().st_size, 1024, endpoint=False, dtype=np.int64):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return f"local-{digest.hexdigest()[:16]}"

    def tensor(self, name: str) -> np.ndarray:
        """The weight whose name ends in `name`. Checkpoints differ in the prefix, such as `transformer.`."""
        for key, file in self._tensor_files.items():
            if key == name or key.endswith(f".{name}"):
                return file.get_tensor(key)
        raise BsfError(f"The weights of {self.name} have no tensor {name}.")

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        folder = self.folder if self._is_local else self._download([_WEIGHTS], self.revision)
        if paths := sorted(folder.glob(_WEIGHTS)):
            return paths
        raise BsfError(f"{self.name} has no weights in safetensors format.")

    @functools.cached_property
    def _tensor_files(self) -> dict[str, Any]:
        files: dict[str, Any] = {}
        for path in self._weight_files:
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except safetensors.SafetensorError as error:
                raise BsfError(f"{path} is truncated or damaged: {error}") from None
            files |= dict.fromkeys(file.keys(), file)
        return files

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
            return auto_class.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise BsfError(f"Cannot read the {part} of {self.name}: {str(error).splitlines()[0]}") from None
