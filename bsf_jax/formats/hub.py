"""Dictionaries on the Hugging Face Hub."""

import os
import re
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, to_path

_FILES = ("dictionary.*", "export/dictionary.*", "cfg.json", "sae_weights.safetensors", "sae.safetensors", "params.*")
_ADDRESS = re.compile(r"(hf://)?(\w[\w.-]*)/([\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?")
_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def locate(name: PathLike) -> Path:
    """A path, or a download of `owner/repository[@revision][/folder]`.

    Without `hf://`, it is a repository only if no local folder is named `owner`, so that a typo stays on this machine.
    """
    address = _ADDRESS.fullmatch(name) if isinstance(name, str) else None
    if not address or (not address[1] and os.path.lexists(address[2])):
        return to_path(name)

    import huggingface_hub

    repository = f"{address[2]}/{address[3]}"
    inside = PurePosixPath(address[5] or "")
    # A config that says where the dictionary reads lies beside its weights, or in a folder above them.
    configs = [folder / "config.json" for folder in (inside, *inside.parents)]
    patterns = [str(path) for path in (inside, *configs, *(inside / file for file in _FILES))]
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=address[4], allow_patterns=patterns), inside)
    except Exception as error:  # those of its HTTP client are not OSErrors
        message = f"{name} is no local path, and the Hub did not supply it: {' '.join(str(error).split())}"
        if is_refusal(error):
            raise BsfError(message) from None
        raise OSError(message) from error


def is_refusal(error: BaseException | None) -> bool:
    """Whether a download failed for a reason that trying again cannot mend, unlike a timeout or a 503."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it stands for whatever kept the Hub from answering
        return is_refusal(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in _TRY_LATER
    return isinstance(error, errors.OfflineModeIsEnabled | errors.HFValidationError)
