"""Shares a pass over a large array among the cores. NumPy's matmul uses them all, and its other functions only one."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
_FLOATS_PER_PART = 2**18  # 1 MiB, which stays in the cache from one operation to the next
_LEAST_PARTS_PER_THREAD = 2
_MOST_THREADS = 8  # more would only wait for the memory, or for Python's lock


def in_parts(work: Callable[[slice], _Result], rows: int, floats_per_row: int) -> list[_Result]:
    """Calls `work` on short slices that together cover the rows, in several threads. Returns the results in order."""
    step = max(1, _FLOATS_PER_PART // max(1, floats_per_row))
    parts = [slice(start, start + step) for start in range(0, max(1, rows), step)]
    count = min(os.cpu_count() or 1, _MOST_THREADS, len(parts) // _LEAST_PARTS_PER_THREAD)
    if count < 2:
        return list(map(work, parts))
    shares = [parts[len(parts) * i // count : len(parts) * (i + 1) // count] for i in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return list(itertools.chain(*threads.map(lambda share: list(map(work, share)), shares)))
