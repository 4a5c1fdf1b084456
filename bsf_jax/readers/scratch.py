"""Room on the local disk for arrays that are compressed, and so cannot be read a few rows at a time."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import UInt8

_ALIGNMENT = 64


class Scratch:
    """One temporary file for all of them. It has no name, so it goes away even if the process is killed."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._ranges: dict[tuple[Path, str], tuple[int, int]] = {}

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def unpacked(self, path: Path, name: str, write: Callable[[IO[bytes]], object]) -> UInt8[np.ndarray, " bytes"]:
        """Maps the bytes that `write` gives for one array of a file. It calls `write` only the first time."""
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        if (path, name) not in self._ranges:
            self._file.write(bytes(-self._file.seek(0, io.SEEK_END) % _ALIGNMENT))
            start = self._file.tell()
            write(self._file)
            self._file.flush()
            self._ranges[path, name] = start, self._file.tell() - start
        start, size = self._ranges[path, name]
        return np.memmap(self._file, np.uint8, "r", start, (size,))
