"""Downloads from the Hugging Face Hub, and the rule for which of their failures may pass."""

from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from bsf_jax.errors import PASSING_FAULT, BsfError, exit_code_of

# A 401 passes if a token or a signed link has expired, and the next start gets a new one.
_TRY_LATER = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def download(repository: str, patterns: list[str], revision: str | None, complaint: str) -> Path:
    """Downloads a repository's files that match the patterns, and returns its folder in the Hub's cache.

    It raises what `failure_of` returns, with a message that begins with `complaint`.
    """
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ValueError) as error:
        cause = " ".join(str(error).split())
        raise failure_of(error, f"{complaint}, and the Hub did not supply it: {cause}") from None


def failure_of(error: BaseException, message: str) -> BsfError | ConnectionError:
    """Returns the error to raise, with this message, after a library failed to fetch or to read something.

    That is `ConnectionError` if the fault may pass, so that a launcher tries again. Otherwise it is `BsfError`.
    """
    return ConnectionError(message) if _may_pass(error) else BsfError(message)


def _may_pass(error: BaseException) -> bool:
    """Libraries wrap a timeout in errors of any kind, even `FileNotFoundError`. So this looks through the causes."""
    import aiohttp
    from huggingface_hub import constants, errors

    for cause in _with_causes(error):
        if isinstance(cause, ConnectionError) and constants.HF_HUB_OFFLINE:  # the user has turned the network off
            return False
        status = _status_of(cause)
        if isinstance(cause, errors.HfHubHTTPError) and status == HTTPStatus.UNAUTHORIZED:
            # The Hub answers 401 for a missing or gated repository too.
            return "Invalid credentials" in cause.response.headers.get("X-Error-Message", "")
        if status:
            return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRY_LATER
        if isinstance(cause, errors.HTTPError | aiohttp.ClientError | ConnectionError | TimeoutError):
            return True
        # Parsers raise OSError for a malformed file too, but then it has no number.
        if isinstance(cause, OSError) and cause.errno and exit_code_of(cause) == PASSING_FAULT:
            return True
    return False


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, then the one that led to it, and so on."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ or error.__context__


def _status_of(error: BaseException) -> int | None:
    """Returns the HTTP status of an error from the Hub's client, or from aiohttp, which reads other URLs."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or getattr(error, "status", None)
