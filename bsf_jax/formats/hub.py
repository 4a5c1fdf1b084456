"""Dictionaries on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, to_path

_FILES = ("dictionary.*", "export/dictionary.*", "cfg.json", "sae_weights.safetensors", "sae.safetensors", "params.*")
_ADDRESS = re.compile(r"(hf://)?(\w[\w.-]*)/([\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")


def locate(name: PathLike) -> Path:
    """A path, or a download of `owner/repository[@revision][/folder]`.

    Without `hf://`, it is a repository only if no local folder is named `owner`, so that a typo stays on this machine.
    """
    address = _ADDRESS.fullmatch(name) if isinstance(name, str) else None
    if not address or (not address[1] and os.path.lexists(address[2])):
        return to_path(name)

    import huggingface_hub

    repository, revision, inside = f"{address[2]}/{address[3]}", address[4], address[5] or ""
    patterns = ["config.json", inside, *(f"{inside}/{file}".lstrip("/") for file in _FILES)]
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns), inside)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise BsfError(f"{name} is no local path, and the Hub did not supply it: {cause}") from None
