"""The ways in which a job ends early, and the exit code of each."""

BAD_INPUT, CANCELLED, STOPPED = 2, 3, 75  # 75 is EX_TEMPFAIL: try again later


class BsfError(ValueError):
    """A problem that the user can mend. The message names the cause, and `bsf` prints it without a traceback."""


class Damaged(BsfError):
    """A file of ours was read to its end, and is truncated or fails its checksum. A read that fails is no damage."""


class Stopped(Exception):
    """A signal ended the job after it had saved its work."""

    state, exit_code = "stopped", STOPPED


class Cancelled(Stopped):
    """`bsf cancel` did, so no launcher restarts it."""

    state, exit_code = "cancelled", CANCELLED


def cause_of(error: BaseException) -> str:
    """One line about an error that may come from deep in a library."""
    first_line = str(error).strip().partition("\n")[0][:300]
    return str(error) if isinstance(error, BsfError | OSError) else f"{type(error).__name__}: {first_line}"
