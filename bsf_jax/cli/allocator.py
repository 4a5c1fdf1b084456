"""XLA:CPU takes a step's working memory from malloc, and glibc hands it back to the system after every step."""

import ctypes
import platform

# The options of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_KEPT_BYTES = 2**26  # the most that a thread's heap can hold


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory, for the whole process. Page faults otherwise take a quarter of a small step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
