"""A folder of files that are costly to make, of which every host of a job gets a copy.

A file appears only when it is whole, and never changes. So jobs need no lock, and a kill loses only the file in
progress. Hosts may share the folder or have one each. A job checks a file against its checksum before it first uses it.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import json
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm
from zlib_ng import zlib_ng

from bsf_jax.corpus.cache_limit import InUse, make_room
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError, reworded
from bsf_jax.formats import files, paths, tensor_header

_log = logging.getLogger(__name__)
VARIABLE = "BSF_TOKEN_CACHE"
ADVICE = f"Set {VARIABLE} to keep tokenized text in another folder."
_SUFFIX = ".safetensors"
_DTYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "U64": "<u8", "F32": "<f4"}
_CHECKSUMS = "checksums"
_SENT_BYTES = 2**22
_CHECKED_BYTES = 2**20
_CHECKING_THREADS = 8
_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_root() -> Path:
    """Returns the folder that holds all tokenized text."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bsf_jax", "tokens")
    folder = os.environ.get(VARIABLE) or default
    if paths.is_remote(folder):
        raise BsfError(f"{VARIABLE} must be a folder on a disk, since its files are memory-mapped.")
    return paths.to_path(folder)


class _Copy(NamedTuple):
    """A file as one host finds it. Hosts that share the folder find equal copies."""

    name: str
    size: int
    inode: int
    modified: int


class Cache:
    """One corpus's folder in the cache.

    Every host must call `names` and `spread` at the same points. The other methods concern only this host.
    """

    def __init__(self, key: str):
        self.folder = cache_root() / key
        self._in_use = InUse(self.folder)
        self._checked: set[_Copy] = set()
        self._has_made_room = False

    def path(self, name: str) -> Path:
        """Returns where the file of this name lies."""
        return self.folder / f"{name}{_SUFFIX}"

    def names(self, prefix: str) -> list[str]:
        """Returns the files with this prefix that any host has, and that are not damaged."""
        names = sorted(set().union(*hosts.gather(lambda: self._own_names(prefix))))
        is_anywhere = np.any(self._checked_sizes(names), axis=0)
        return list(itertools.compress(names, is_anywhere))

    def spread(self, names: Sequence[str]) -> bool:
        """Gives each host those of the files that it lacks. Returns False, and sends nothing, if one is nowhere."""
        sizes = self._checked_sizes(names)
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
        found = self._find(name)
        if found and self._is_sound(found):
            return
        self._receipt(name, Path(file.name)).touch()  # first, so that the file is never without it
        Path(file.name).replace(self.path(name))

    def discard(self, name: str) -> None:
        """Deletes this host's copy of a file."""
        with self._advising():
            self.path(name).unlink(missing_ok=True)

    def check_space(self, needed: int) -> None:
        """Makes room for `needed` bytes. Refuses a disk that is too small or read-only, before any long work."""
        with self._advising():
            self._prepare(needed)
        try:
            paths.check_space(self.folder, needed, "The tokenized text")
        except BsfError as error:
            raise BsfError(f"{error} {ADVICE}") from None

    def _prepare(self, needed: int = 0) -> None:
        self._in_use.mark()
        (self.folder / _CHECKSUMS).mkdir(exist_ok=True)
        if needed or not self._has_made_room:  # not for every file, since it lists the whole cache
            make_room(self.folder.parent, needed)
            self._has_made_room = True
        for path in self.folder.glob(".*.partial"):
            with contextlib.suppress(FileNotFoundError):  # its writer may finish meanwhile
                if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    path.unlink()

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise reworded(error, f"Cannot write to {self.folder}: {error.strerror or error}. {ADVICE}") from error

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
        return [path.stem for path in self.folder.glob(f"{prefix}*{_SUFFIX}")]

    def _find(self, name: str) -> _Copy | None:
        try:
            status = self.path(name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _Copy(name, status.st_size, status.st_ino, status.st_mtime_ns)

    def _checked_sizes(self, names: Sequence[str]) -> list[list[int]]:
        """Returns each file's size on each host, or 0 if it is missing or damaged there.

        Of the hosts that share a copy, only one reads it. So a job reads a shared folder once, on any number of hosts.
        """
        found = hosts.gather(lambda: [self._find(name) for name in names])
        by_host = [[_Copy(*copy) if copy else None for copy in copies] for copies in found]
        holders = collections.defaultdict(list)
        for host, copies in enumerate(by_host):
            for copy in filter(None, copies):
                holders[copy].append(host)
        me = hosts.my_share(list(range(len(by_host))))[0]
        mine = [copy for copy, some in holders.items() if some[zlib_ng.crc32(copy.name.encode()) % len(some)] == me]
        damaged = {_Copy(*copy) for share in hosts.gather(lambda: self._drop_damaged(mine)) for copy in share}
        if damaged:
            first = self.path(min(damaged).name)
            _log.warning(f"The token cache has damaged files, which are made again: {len(damaged)}, such as {first}.")
        return [[copy.size if copy and copy not in damaged else 0 for copy in copies] for copies in by_host]

    def _drop_damaged(self, copies: list[_Copy]) -> list[_Copy]:
        """Checks some files. It returns those that are damaged, and deletes them if it may."""
        damaged = []
        total = sum(copy.size for copy in copies)
        bar = tqdm(total=total, desc="Checking the token cache", unit="B", unit_scale=True, delay=2, leave=False)
        with bar, concurrent.futures.ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            for copy, is_sound in zip(copies, threads.map(self._is_sound, copies), strict=True):
                bar.update(copy.size)
                if not is_sound:
                    damaged.append(copy)
                    with contextlib.suppress(OSError):
                        self.path(copy.name).unlink()
        return damaged

    def _is_sound(self, copy: _Copy) -> bool:
        with contextlib.suppress(FileNotFoundError):  # another job may have found it damaged first
            if copy not in self._checked and self._receipt(copy.name, self.path(copy.name)).exists():
                self._checked.add(copy)
        return copy in self._checked

    def _receipt(self, name: str, content: Path) -> Path:
        """Returns the empty file that exists if `content` was published under this name. It is named by the checksum.

        Two jobs may publish other bytes under one name at once. Each then leaves its own receipt.
        """
        checksum = 0
        with content.open("rb") as file:
            while piece := file.read(_CHECKED_BYTES):
                checksum = zlib_ng.crc32(piece, checksum)
        return self.folder / _CHECKSUMS / f"{name}.{checksum:08x}"


def as_array(content: Any) -> np.ndarray:
    """Returns plain values as an array of bytes, so that they can lie in a file of arrays."""
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def from_array(array: np.ndarray) -> Any:
    """Undoes `as_array`."""
    return json.loads(array.tobytes())
