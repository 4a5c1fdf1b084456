"""XLA:CPU takes a step's working memory from malloc, and glibc hands it back to the system after every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_KEPT_BYTES = 2**26  # the most that a thread's heap can hold


def keep_freed_memory() -> None:
    """For the whole process. Without it, page faults take up to a quarter of a small step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
