"""Downloads of models and dictionaries from the Hugging Face Hub."""

from http import HTTPStatus
from pathlib import Path

from bsf_jax.errors import BsfError

_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def download(repository: str, patterns: list[str], revision: str | None, complaint: str) -> Path:
    """Returns the cache's folder for a repository, once it holds the files that match the patterns.

    A refusal is a `BsfError`. A timeout, a broken connection or a server's error is a `ConnectionError`, and may pass.
    `complaint` opens the message of either.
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
        raise (ConnectionError if may_pass else BsfError)(message) from None
