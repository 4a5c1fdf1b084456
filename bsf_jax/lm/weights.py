"""Reads tensors from safetensors files, and refuses quantized ones that would be taken for plain weights."""

import math
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from jaxtyping import Float

from bsf_jax.errors import BsfError

_PLAIN_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_PIECE_BYTES = 2**23
_READERS = 16
_SAMPLES = 4  # of each tensor. Released fingerprints depend on these two.
_SAMPLE_VALUES = 1024
# The scales are for a quantized cache of keys and values. They do not change what the weights mean.
_BESIDE_A_WEIGHT = ("weight", "bias", "q_scale", "k_scale", "v_scale")
_ADVICE = "Its weights are quantized or altered in a way that no back end reads. Use the unquantized model."


class StoredTensor(NamedTuple):
    """A tensor in a file. The safetensors library would read it on one thread, and cannot read 8-bit floats."""

    path: Path
    name: str
    dtype: str  # as safetensors names it, such as "BF16"
    shape: list[int]
    start: int  # in bytes from the start of the file
    size: int  # in bytes

    def read(self) -> np.ndarray:
        """Reads it in its stored type. Threads share the work, since one cannot keep a fast disk busy."""
        self.check_type(is_weight=True)
        data = np.empty(self.size, np.uint8)

        def read_piece(offset: int) -> None:
            piece = data[offset : offset + _PIECE_BYTES]
            with self.path.open("rb") as file:
                file.seek(self.start + offset)
                if file.readinto(piece.data) != len(piece):
                    raise BsfError(f"{self.path} is truncated.")

        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(read_piece, range(0, len(data), _PIECE_BYTES)))
        return data.view(_PLAIN_TYPES[self.dtype]).reshape(self.shape)

    def check_type(self, is_weight: bool) -> None:
        """Refuses floats of 8 bits or fewer, and weights of integers. Other integers are masks or indices."""
        if self.dtype not in _PLAIN_TYPES and (is_weight or self.dtype.startswith("F")):
            raise BsfError(f"{self.path} stores {self.name} as {self.dtype}. {_ADVICE}")

    def samples(self, every_row: bool = False) -> Float[np.ndarray, " n"]:
        """Returns some of its values as float32: a few short runs, or the first of every row."""
        dtype = _PLAIN_TYPES.get(self.dtype, np.uint8)  # quantized weights are sampled as bytes
        values = np.memmap(self.path, np.uint8, "r", self.start, self.size).view(dtype)
        if every_row:
            return np.array(values[:: len(values) // self.shape[0]], np.float32)
        firsts = range(0, len(values), max(_SAMPLE_VALUES, len(values) // _SAMPLES))
        return np.concatenate([values[first : first + _SAMPLE_VALUES] for first in firsts]).astype(np.float32)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of a safetensors file, in the order in which they lie."""
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise BsfError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    try:
        opened = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise BsfError(f"{path} is truncated or damaged: {error}") from None
    # The library has checked that the tensors lie end to end, up to the end of the file.
    start = path.stat().st_size
    tensors = {}
    for name in reversed(opened.offset_keys()):
        view = opened.get_slice(name)
        bits = re.search(r"\d+", view.get_dtype())  # of one value. BOOL names none, and takes a byte.
        size = math.prod(view.get_shape()) * (int(bits[0]) if bits else 8) // 8
        start -= size
        tensors[name] = StoredTensor(path, name, view.get_dtype(), view.get_shape(), start, size)
    return dict(reversed(tensors.items()))


def check_nothing_alters(model_name: str, used: Collection[str], others: Iterable[str]) -> None:
    """Refuses any of the other tensors that belongs to the module of a used weight, as a scale or a zero point does."""
    modules = {name.removesuffix(".weight") for name in used if name.endswith(".weight")}
    for name in sorted(others):
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if ".".join(parts[:depth]) in modules and ".".join(parts[depth:]) not in _BESIDE_A_WEIGHT:
                raise BsfError(f"{model_name} has the tensor {name}, which would be ignored. {_ADVICE}")
