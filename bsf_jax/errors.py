"""The error that users are meant to read."""


class BsfError(ValueError):
    """A problem that the user can mend. The message names the cause, and `bsf` prints it without a traceback."""
