"""The files in which other tools save activations. Each opens as a table of rows, without reading them."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from jaxtyping import Float

from bsf_jax.errors import BsfError, cause_of

_FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def open_rows(path: Path) -> Any:
    """It has a `shape` of [N, d] and a `dtype`, and a slice of it is an array."""
    if not is_array_file(path):
        raise BsfError(f"{path} is neither a .npy, .safetensors or .arrow file, nor the folder of a store.")
    try:
        rows = _OPENERS[path.suffix.lower()](path)
    except BsfError:
        raise
    except (ValueError, OSError, safetensors.SafetensorError) as error:
        raise BsfError(f"{path} is truncated, or is not an array of numbers: {cause_of(error)}") from None
    if len(rows.shape) != 2 or 0 in rows.shape:
        raise BsfError(f"{path} has shape {rows.shape}. Activations must have shape [tokens, width].")
    if rows.dtype.type not in _FLOATS.values():
        raise BsfError(f"{path} holds {rows.dtype}. Activations must be bfloat16, float16, float32 or float64.")
    return rows


def _open_safetensors(path: Path) -> Float[np.ndarray, "N d"]:
    """Mapped by hand, since the library would copy the rows a second time."""
    with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    floats = [name for name, tensor in header.items() if name != "__metadata__" and tensor["dtype"] in _FLOATS]
    if "activations" not in floats and len(floats) != 1:
        raise BsfError(f"{path} must hold one tensor of floats, or one named 'activations'. It has {floats}.")
    tensor = header["activations" if "activations" in floats else floats[0]]
    return np.memmap(path, _FLOATS[tensor["dtype"]], "r", start + tensor["data_offsets"][0], tuple(tensor["shape"]))


class _SaeLensCache:
    """A record is a sequence. Its first position, and BOS wherever it stands, come as zeros, which are masked."""

    def __init__(self, path: Path):
        import pyarrow

        self._table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
        hooks = [name for name in self._table.column_names if name != "token_ids"]
        if len(hooks) != 1 or not len(self._table):
            raise BsfError(f"{path} is not SAELens's cache of one hook: its columns are {self._table.column_names}.")
        self._hook, self._bos = hooks[0], None
        first = self._read(self._hook, 0, 1)
        self._length, self.dtype = first.shape[1], first.dtype
        self.shape = len(self._table) * self._length, *first.shape[2:]
        if "token_ids" in self._table.column_names and len(self._table) > 1:
            openers = np.unique(self._read("token_ids", 0, 64)[:, 0])
            self._bos = openers[0] if len(openers) == 1 else None

    def __getitem__(self, rows: slice) -> Float[np.ndarray, "N d"]:
        start, stop, _ = rows.indices(self.shape[0])
        first, last = start // self._length, -(-stop // self._length)
        sequences = self._read(self._hook, first, last).copy()
        sequences[:, 0] = 0
        if self._bos is not None:
            sequences[self._read("token_ids", first, last) == self._bos] = 0
        return sequences.reshape(-1, self.shape[1])[start - first * self._length :][: stop - start]

    def _read(self, column: str, first: int, stop: int) -> np.ndarray:
        nested = self._table[column][first:stop].combine_chunks()
        nested, shape = getattr(nested, "storage", nested), [len(nested)]
        while hasattr(nested, "flatten"):
            shape.append(len(nested[0]))
            nested = nested.flatten()
        return nested.to_numpy(zero_copy_only=False).reshape(shape)


_OPENERS: dict[str, Any] = {
    ".npy": lambda path: np.lib.format.open_memmap(path, mode="r"),
    ".safetensors": _open_safetensors,
    ".arrow": _SaeLensCache,
}
