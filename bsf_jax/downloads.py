"""Downloads of models and dictionaries from the Hugging Face Hub."""

from http import HTTPStatus
from pathlib import Path

from bsf_jax.errors import BsfError

_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def download(repository: str, patterns: list[str], revision: str | None, complaint: str) -> Path:
    """Downloads a repository's files that match the patterns, and returns its folder in the Hub's cache.

    If the Hub refuses, it raises `BsfError`. After a timeout, a broken connection or a server's error, it raises
    `ConnectionError`, so that a launcher tries again. Both messages begin with `complaint`.
    """
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ValueError) as error:
        # The library wraps what went wrong when it then finds nothing in its cache.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            may_pass = cause.response.status_code >= 500 or cause.response.status_code in _TRY_LATER
        else:
            may_pass = isinstance(cause, errors.HTTPError)
        message = f"{complaint}, and the Hub did not supply it: {' '.join(str(error).split())}"
        if may_pass:
            raise ConnectionError(message) from None
        raise BsfError(message) from None
