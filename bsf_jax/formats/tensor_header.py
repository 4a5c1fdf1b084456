"""The layout of a safetensors file. The library does not say where a tensor lies, and copies all that it handles."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bsf_jax.errors import Damaged
from bsf_jax.formats.paths import read_range

_USUAL_HEADER_BYTES = 4096  # our own files have a few tensors each
_LONGEST_HEADER_BYTES = 10**8  # the format's limit
# NumPy's name for each of the format's types.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TensorEntry(NamedTuple):
    """A tensor's type and shape, and where its bytes lie in the file."""

    dtype: str  # as safetensors names it, such as "I32"
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    stop: int


def serialize(tensors: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """Returns the pieces of a file: its header, and then each array's own memory."""
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # widest first keeps each one aligned
    header = {}
    start = 0
    for name in names:
        array = arrays[name]
        offsets = start, start + array.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        start += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(arrays[name].reshape(-1).view(np.uint8).data for name in names)]


def read_header(path: Path) -> dict[str, TensorEntry]:
    """Returns where each tensor lies. Raises `Damaged` unless the file ends just where its last tensor does."""
    head = read_range(path, 0, _USUAL_HEADER_BYTES)
    base = 8 + int.from_bytes(head[:8], "little")
    if len(head) < base < _LONGEST_HEADER_BYTES:
        head = read_range(path, 0, base)
    try:
        entries = {
            name: TensorEntry(entry["dtype"], tuple(entry["shape"]), *(base + at for at in entry["data_offsets"]))
            for name, entry in json.loads(head[8:base]).items()
            if name != "__metadata__"
        }
        end = max(entry.stop for entry in entries.values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is truncated or damaged: its header cannot be read.") from None
    if len(read_range(path, end - 1, end + 1)) != 1:
        raise Damaged(f"{path} is truncated.")
    return entries


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a local file, memory-mapped. It leaves out any of a type that NumPy lacks."""
    import ml_dtypes  # noqa: F401  (gives NumPy bfloat16, which a dictionary can be opened without)

    entries = read_header(path)
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    return {
        name: content[start:stop].view(_DTYPES[dtype]).reshape(shape)
        for name, (dtype, shape, start, stop) in entries.items()
        if dtype in _DTYPES
    }


def is_whole(path: Path) -> bool:
    """Returns whether the file exists, and is as long as its header says."""
    try:
        read_header(path)
    except (Damaged, FileNotFoundError):
        return False
    return True
