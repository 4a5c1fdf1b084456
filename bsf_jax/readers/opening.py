"""The one way to open a user's file, on a disk or in a bucket. Its suffix says how it is compressed."""

import contextlib
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec.compression

from bsf_jax.errors import BsfError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

# Each suffix, with fsspec's name for its compression.
COMPRESSIONS = {
    ".bz2": "bz2",
    ".gz": "gzip",
    ".gzip": "gzip",
    ".lz4": "lz4",
    ".xz": "xz",
    ".zip": "zip",
    ".zst": "zstd",
    ".zstd": "zstd",
}
# For bad bytes, gzip, bz2 and Arrow raise OSError, and lz4 raises RuntimeError.
_DECODING_ERRORS = (EOFError, OSError, RuntimeError, ZstdError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_BUFFER_BYTES = 2**16


def compression_of(path: Path) -> str | None:
    """Returns fsspec's name for the file's compression, if it has one."""
    return COMPRESSIONS.get(path.suffix.lower())


def uncompressed_name(path: Path) -> str:
    """Returns the file's name in lower case, without the suffix of its compression."""
    return (path.stem if compression_of(path) else path.name).lower()


def suffix_of(path: Path) -> str:
    """Returns the suffix that gives the file's format, such as ".jsonl" for `a.JSONL.zst`."""
    return Path(uncompressed_name(path)).suffix


@contextlib.contextmanager
def open_raw(path: Path, part: range | None = None) -> Iterator[IO[bytes]]:
    """Opens a file's bytes for a decoder. If the decoder fails although every read worked, the file is refused."""
    with path.open("rb") as file:
        watched = _Watched(file, part)
        try:
            yield io.BufferedReader(watched, _BUFFER_BYTES)
        except _DECODING_ERRORS as error:
            if watched.fault:
                raise watched.fault from None
            raise BsfError(f"{path} is truncated or damaged: {error}") from None


@contextlib.contextmanager
def open_text(path: Path, part: range | None = None) -> Iterator[IO[str]]:
    """Opens UTF-8 text, with any line ends, and decompresses it as it is read. `part` chooses some of its bytes."""
    try:
        with open_raw(path, part) as raw, io.TextIOWrapper(_decompressed(raw, path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise BsfError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _decompressed(raw: IO[bytes], path: Path) -> Any:
    compression = compression_of(path)
    if compression != "zip":
        return fsspec.compression.compr[compression](raw, mode="rb")
    # fsspec would take the first file of many, in silence.
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise BsfError(f"{path} holds {len(names)} files, and only a zip of one file is read. Unpack it.")
    return archive.open(names[0])


class _Watched(io.RawIOBase):
    """A file that remembers a failed read. A decoder raises OSError for damaged bytes too, which is another fault."""

    def __init__(self, file: IO[bytes], part: range | None):
        self._file = file
        self._part = part
        if part is not None:
            file.seek(part.start)
        self.fault: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        size = len(buffer) if self._part is None else min(len(buffer), self._part.stop - self._file.tell())
        try:
            data = self._file.read(size)
        except Exception as error:
            self.fault = error
            raise
        buffer[: len(data)] = data
        return len(data)
