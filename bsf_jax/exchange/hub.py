"""Dictionaries on the Hugging Face Hub."""

import os
import re
from pathlib import Path, PurePosixPath

from bsf_jax.downloads import download
from bsf_jax.formats.paths import PathLike, to_path

_OURS = ("dictionary.*", "export/dictionary.*")
_FILES = (*_OURS, "cfg.json", "sae_weights.safetensors", "sae.safetensors", "params.*", "ae.pt")
_ADDRESS = re.compile(r"(hf://)?(\w[\w.-]*)/([\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")


def locate(name: PathLike) -> Path:
    """Returns a local path as it is, or downloads `owner/repository[@revision][/folder]`.

    Without `hf://`, it is a repository only if no local folder is named `owner`, so that a typo stays on this machine.
    """
    address = _ADDRESS.fullmatch(name) if isinstance(name, str) else None
    if not address or (not address[1] and os.path.lexists(address[2])):
        return to_path(name)

    repository = f"{address[2]}/{address[3]}"
    inside = PurePosixPath(address[5] or "")
    # A config that says where the dictionary reads lies beside its weights, or in a folder above them.
    configs = [folder / "config.json" for folder in (inside, *inside.parents)]
    patterns = [str(path) for path in (inside, *configs, *(inside / file for file in _FILES))]
    return download(repository, patterns, address[4], f"{name} is no local path") / inside
