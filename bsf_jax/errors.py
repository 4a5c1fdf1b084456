"""The ways in which a job ends early, and the exit code of each. Every command and launcher follows this rule.

| What happened | Raised as                                          | Exit code | A launcher                   |
|---------------|----------------------------------------------------|-----------|------------------------------|
| Bad input     | `BsfError`, a path that cannot be used, no memory  | 2         | ends the job                 |
| Damage        | `Damaged`                                          | 2         | ends the job                 |
| Passing fault | any other `OSError`: a 503, a full disk, a bad GPU | 74        | restarts it, a few times     |
| Crash         | any other exception                                | 1         | restarts it, a few times     |
| Signal        | `Stopped`                                          | 75        | requeues it, if it can       |
| `bsf cancel`  | `Cancelled`                                        | 3         | ends the job                 |

A read that fails says nothing about the file, so never turn an `OSError` into `BsfError` or `Damaged`.
"""

import errno

CRASHED = 1
BAD_INPUT = 2
CANCELLED = 3
PASSING_FAULT = 74  # EX_IOERR
STOPPED = 75  # EX_TEMPFAIL

_BAD_PATHS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV)  # what a file system answers if it can never do that
_BAD_PATH_NUMBERS = (errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS, *UNSUPPORTED)  # these have no class of their own


class BsfError(ValueError):
    """A problem that the user can mend. The message names the cause, and `bsf` prints it without a traceback."""


class Damaged(BsfError):
    """A file of ours was read to its end, and is truncated or fails its checksum. A read that fails is no damage."""


class Stopped(Exception):
    """A signal ended the job after it had saved its work."""

    state = "stopped"
    exit_code = STOPPED


class Cancelled(Stopped):
    """`bsf cancel` ended the job, so no launcher restarts it."""

    state = "cancelled"
    exit_code = CANCELLED


def exit_code_of(error: BaseException) -> int:
    """Returns the exit code of a command that ends with this error."""
    if isinstance(error, Stopped):
        return error.exit_code
    if isinstance(error, (BsfError, MemoryError, *_BAD_PATHS)):
        return BAD_INPUT
    if isinstance(error, OSError):
        return BAD_INPUT if error.errno in _BAD_PATH_NUMBERS else PASSING_FAULT
    return CRASHED


def reworded(error: OSError, message: str) -> OSError:
    """Returns an error with a better message, and with the same exit code."""
    kind = next((kind for kind in _BAD_PATHS if isinstance(error, kind)), OSError)
    clearer = kind(message)
    clearer.errno = error.errno
    return clearer


def cause_of(error: BaseException) -> str:
    """Returns one line about an error that may come from deep in a library."""
    text = str(error).strip()
    if not text:  # as for a timeout
        return type(error).__name__
    if isinstance(error, BsfError | OSError):
        return text
    return f"{type(error).__name__}: {text.splitlines()[0][:300]}"
