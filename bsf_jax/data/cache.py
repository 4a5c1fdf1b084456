"""A folder of files that are costly to make, of which every host of a job gets a copy.

A file appears only when it is whole, and never changes. So jobs need no lock, and a kill loses only the file in
progress. Hosts may share the folder or have one each.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from jax.experimental import multihost_utils

from bsf_jax import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths, tensor_header

VARIABLE = "BSF_TOKEN_CACHE"
ADVICE = f"Set {VARIABLE} to keep tokenized text in another folder."
_SUFFIX = ".safetensors"
_DTYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "U64": "<u8", "F32": "<f4"}
_SENT_BYTES = 2**22
_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_root() -> Path:
    """Returns the folder that holds all tokenized text."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bsf_jax", "tokens")
    folder = os.environ.get(VARIABLE) or default
    if paths.is_remote(folder):
        raise BsfError(f"{VARIABLE} must be a folder on a disk, since its files are memory-mapped.")
    return paths.to_path(folder)


class Cache:
    """One corpus's folder in the cache.

    Every host must call `names` and `spread` at the same points. The other methods concern only this host.
    """

    def __init__(self, key: str):
        self.folder = cache_root() / key

    def path(self, name: str) -> Path:
        """Returns where the file of this name lies."""
        return self.folder / f"{name}{_SUFFIX}"

    def names(self, prefix: str) -> list[str]:
        """Returns the files with this prefix that any host has."""
        return sorted(set().union(*hosts.gather(lambda: self._own_names(prefix))))

    def spread(self, names: Sequence[str]) -> bool:
        """Gives each host those of the files that it lacks. Returns False, and sends nothing, if one is nowhere."""
        sizes = hosts.gather(lambda: [self._size(name) for name in names])  # 0 for a file that is missing
        if not np.max(sizes, axis=0).all():
            return False
        me = hosts.my_share(list(range(len(sizes))))[0]
        for name, by_host in zip(names, zip(*sizes, strict=True), strict=True):
            if not all(by_host):
                self._send(name, max(by_host), me == np.argmax(by_host), not by_host[me])
        return True

    def read(self, name: str) -> dict[str, np.ndarray]:
        """Returns a file's arrays, memory-mapped."""
        places = tensor_header.read_header(self.path(name))
        content = np.asarray(np.memmap(self.path(name), np.uint8, "r"))
        return {
            key: content[place.start : place.stop].view(_DTYPES[place.dtype]).reshape(place.shape)
            for key, place in places.items()
        }

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes a file, unless another job has just done so."""
        with self.scratch() as file:
            files.dump_tensors(file, arrays)
            self.publish(file, name)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[IO[bytes]]:
        """Yields a new file, which is deleted unless it is published."""
        path = self.folder / f".{uuid.uuid4().hex}.partial"
        with self._advising():
            self._prepare()
            try:
                with path.open("wb") as file:
                    yield file
            finally:
                path.unlink(missing_ok=True)

    def publish(self, file: IO[bytes], name: str) -> None:
        """Gives a scratch file its name. It keeps one that is already there, which another job may have mapped."""
        file.flush()
        os.fsync(file.fileno())
        if not tensor_header.is_whole(self.path(name)):
            Path(file.name).replace(self.path(name))

    def discard(self, name: str) -> None:
        """Deletes this host's copy of a file."""
        self.path(name).unlink(missing_ok=True)

    def check_space(self, needed: int) -> None:
        """Refuses a disk that is too small, before any long work."""
        with self._advising():
            self._prepare()
        try:
            paths.check_space(self.folder, needed, "The tokenized text")
        except BsfError as error:
            raise BsfError(f"{error} {ADVICE}") from None

    def _prepare(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's text
        for path in self.folder.glob(".*.partial"):
            with contextlib.suppress(FileNotFoundError):  # its writer may finish meanwhile
                if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    path.unlink()

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise type(error)(f"Cannot write to {self.folder}: {error.strerror or error}. {ADVICE}") from error

    def _send(self, name: str, size: int, is_sender: bool, is_receiver: bool) -> None:
        """Sends a file over the devices' own network. The coordinator would keep all that went through it."""
        with self.scratch() if is_receiver else contextlib.nullcontext() as file:
            for start in range(0, size, _SENT_BYTES):
                content = paths.read_range(self.path(name), start, start + _SENT_BYTES) if is_sender else b""
                words = np.frombuffer(content.ljust(_SENT_BYTES, b"\0"), np.uint32)
                received = multihost_utils.broadcast_one_to_all(words, is_source=bool(is_sender))
                if file:
                    file.write(received.tobytes()[: size - start])
            if file:
                self.publish(file, name)

    def _own_names(self, prefix: str) -> list[str]:
        names = [name.removesuffix(_SUFFIX) for name in paths.names_in(self.folder) if name.startswith(prefix)]
        return list(filter(self._size, names))

    def _size(self, name: str) -> int:
        return self.path(name).stat().st_size if tensor_header.is_whole(self.path(name)) else 0


def as_array(content: Any) -> np.ndarray:
    """Returns plain values as an array of bytes, so that they can lie in a file of arrays."""
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def from_array(array: np.ndarray) -> Any:
    """Undoes `as_array`."""
    return json.loads(array.tobytes())
