"""Reads tensors from safetensors files, and refuses quantized ones that would be taken for plain weights."""

import json
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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


class WeightsFile:
    """One safetensors file."""

    def __init__(self, path: Path):
        self.path = path
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise BsfError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
            try:
                safetensors.safe_open(path, framework="numpy")  # checks the header against the file's size
            except safetensors.SafetensorError as error:
                raise BsfError(f"{path} is truncated or damaged: {error}") from None
            file.seek(0)
            self.entries: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        self.entries.pop("__metadata__", None)

    def tensor(self, name: str) -> np.ndarray:
        """Reads a tensor in its stored type. Threads share the work, since one cannot keep a fast disk busy."""
        entry = self.entries[name]
        if entry["dtype"] not in _PLAIN_TYPES:
            raise self._misread(name)
        start, end = entry["data_offsets"]
        data = np.empty(end - start, np.uint8)

        def read_piece(offset: int) -> None:
            piece = data[offset : offset + _PIECE_BYTES]
            with self.path.open("rb") as file:
                file.seek(self._data_start + start + offset)
                if file.readinto(piece.data) != len(piece):
                    raise BsfError(f"{self.path} is truncated.")

        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(read_piece, range(0, len(data), _PIECE_BYTES)))
        return data.view(_PLAIN_TYPES[entry["dtype"]]).reshape(entry["shape"])

    def check_types(self) -> None:
        """Refuses floats of 8 bits or fewer, and weights of integers. Other integers are masks or indices."""
        for name, entry in self.entries.items():
            if entry["dtype"] not in _PLAIN_TYPES and (entry["dtype"].startswith("F") or name.endswith("weight")):
                raise self._misread(name)

    def samples(self, name: str, every_row: bool) -> Float[np.ndarray, " n"]:
        """Returns some of a tensor's values as float32: a few short runs, or the first of every row."""
        entry = self.entries[name]
        start, end = entry["data_offsets"]
        # Quantized weights are sampled as bytes.
        dtype = _PLAIN_TYPES.get(entry["dtype"], np.uint8)
        values = np.memmap(self.path, np.uint8, "r", self._data_start + start, end - start).view(dtype)
        if every_row:
            return np.array(values[:: len(values) // entry["shape"][0]], np.float32)
        firsts = range(0, len(values), max(_SAMPLE_VALUES, len(values) // _SAMPLES))
        return np.concatenate([values[first : first + _SAMPLE_VALUES] for first in firsts]).astype(np.float32)

    def _misread(self, name: str) -> BsfError:
        return BsfError(f"{self.path} stores {name} as {self.entries[name]['dtype']}. {_ADVICE}")


def check_nothing_alters(model_name: str, used: Collection[str], others: Iterable[str]) -> None:
    """Refuses any of the other tensors that belongs to the module of a used weight, as a scale or a zero point does."""
    modules = {name.removesuffix(".weight") for name in used if name.endswith(".weight")}
    for name in sorted(others):
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if ".".join(parts[:depth]) in modules and ".".join(parts[depth:]) not in _BESIDE_A_WEIGHT:
                raise BsfError(f"{model_name} has the tensor {name}, which would be ignored. {_ADVICE}")
