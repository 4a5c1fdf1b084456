"""The header of a safetensors file, which tells its tensors' shapes, and whether the file is whole, in two reads."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from bsf_jax.errors import Damaged
from bsf_jax.formats.paths import read_range

_LONGEST_HEADER = 4096  # our files have a few tensors each


class TensorPlace(NamedTuple):
    """A tensor's type and shape, and where its bytes lie in the file."""

    dtype: str  # as safetensors names it, such as "I32"
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    stop: int


def make_header(tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]]) -> bytes:
    """Returns the start of a file in which tensors of these types and shapes follow, in this order."""
    header = {}
    start = 0
    for name, (dtype, shape) in tensors.items():
        stop = start + dtype.itemsize * math.prod(shape)
        spec = safetensors.TensorSpec(dtype=dtype.name, shape=shape, data_ptr=0, data_len=0)
        header[name] = {"dtype": spec.dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(path: Path) -> dict[str, TensorPlace]:
    """Returns where each tensor lies. Raises `Damaged` unless the file ends just where its last tensor does."""
    head = read_range(path, 0, _LONGEST_HEADER)
    base = 8 + int.from_bytes(head[:8], "little")
    try:
        places = {
            name: TensorPlace(entry["dtype"], tuple(entry["shape"]), *(base + at for at in entry["data_offsets"]))
            for name, entry in json.loads(head[8:base]).items()
        }
        end = max(place.stop for place in places.values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is damaged: its header cannot be read.") from None
    if len(read_range(path, end - 1, end + 1)) != 1:
        raise Damaged(f"{path} is truncated.")
    return places


def is_whole(path: Path) -> bool:
    """Returns whether the file exists, and is as long as its header says."""
    try:
        read_header(path)
    except (Damaged, FileNotFoundError):
        return False
    return True
