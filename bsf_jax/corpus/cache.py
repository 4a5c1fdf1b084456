"""A folder of files that are costly to make, of which every host of a job gets a copy.

A file appears only when it is whole, and its name ends in its checksum. So jobs need no lock, and a kill loses only the
file in progress. Hosts may share the folder or have one each. A job checks a file before it first uses it.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import json
import logging
import os
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from bsf_jax.corpus.cache_limit import InUse, make_room
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError, reworded
from bsf_jax.formats import paths

_log = logging.getLogger(__name__)
VARIABLE = "BSF_TOKEN_CACHE"
_ADVICE = f"Set {VARIABLE} to keep tokenized text in another folder."
_CHECKSUM_DIGITS = 16
_SENT_BYTES = 2**22
_CHECKING_THREADS = 8
_ABANDONED_AFTER_SECONDS = 24 * 3600


class _Copy(NamedTuple):
    """A file as one host finds it. Hosts that share the folder find equal copies."""

    name: str
    size: int
    inode: int
    modified: int


class Cache:
    """One corpus's folder in the cache. Every host must call `fetch` at the same points."""

    def __init__(self, key: str):
        root = os.environ.get(VARIABLE) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bsf_jax", "tokens")
        if paths.is_remote(root):
            raise BsfError(f"{VARIABLE} must be a folder on a disk, since its files are memory-mapped.")
        self.folder = paths.to_path(root) / key
        self._in_use = InUse(self.folder)
        self._checked: set[_Copy] = set()
        self._has_made_room = False

    def fetch(self, *prefixes: str) -> list[Path]:
        """Returns the undamaged files whose names start with one of these. A host that lacks one is sent it."""
        by_host = [set(map(_Copy._make, copies)) for copies in hosts.gather(lambda: self._own_copies(prefixes))]
        damaged = self._find_damaged(by_host)
        sizes_by_host = [{copy.name: copy.size for copy in copies - damaged} for copies in by_host]
        names = sorted(set().union(*sizes_by_host))
        for name in names:
            holders = [host for host, sizes in enumerate(sizes_by_host) if name in sizes]
            if len(holders) == len(by_host):
                continue
            pieces = _broadcast(self.folder / name, sizes_by_host[holders[0]][name], sender=holders[0])
            if jax.process_index() in holders:
                collections.deque(pieces, maxlen=0)  # every host must take part in a broadcast
            else:
                self.write(Path(name).stem, pieces)
        return [self.folder / name for name in names]

    def write(self, stem: str, pieces: Iterable[bytes | memoryview]) -> Path:
        """Writes a file on this host, and returns its path. Its suffix is the start of its SHA-256."""
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        checksum = hashlib.sha256()
        with self._advising():
            self._prepare()
            try:
                with partial.open("wb") as file:
                    for piece in pieces:
                        file.write(piece)
                        checksum.update(piece)
                    file.flush()
                    os.fsync(file.fileno())
                path = self.folder / f"{stem}.{checksum.hexdigest()[:_CHECKSUM_DIGITS]}"
                if not _is_sound(path):  # another job may have just written it, and mapped it
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return path

    def check_space(self, needed: int) -> None:
        """Makes room for `needed` bytes. Refuses a disk that is too small or read-only, before any long work."""
        with self._advising():
            self._prepare(needed)
        try:
            paths.check_space(self.folder, needed, "The tokenized text")
        except BsfError as error:
            raise BsfError(f"{error} {_ADVICE}") from None

    def _prepare(self, needed: int = 0) -> None:
        self._in_use.mark()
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
            raise reworded(error, f"Cannot write to {self.folder}: {error.strerror or error}. {_ADVICE}") from error

    def _own_copies(self, prefixes: tuple[str, ...]) -> list[_Copy]:
        copies = []
        for name in paths.names_in(self.folder):
            if name.startswith(prefixes):
                with contextlib.suppress(FileNotFoundError):  # another job has just found it damaged
                    status = (self.folder / name).stat()
                    copies.append(_Copy(name, status.st_size, status.st_ino, status.st_mtime_ns))
        return copies

    def _find_damaged(self, by_host: list[set[_Copy]]) -> set[_Copy]:
        """Checks the copies that are new to this job. Of the hosts that share one, only one reads it."""
        mine = []
        for copy in by_host[jax.process_index()] - self._checked:
            holders = [host for host, copies in enumerate(by_host) if copy in copies]
            if holders[zlib.crc32(copy.name.encode()) % len(holders)] == jax.process_index():
                mine.append(copy)
        damaged = {_Copy(*copy) for share in hosts.gather(lambda: self._drop_damaged(mine)) for copy in share}
        self._checked |= set().union(*by_host) - damaged
        if damaged:
            first = self.folder / min(damaged).name
            _log.warning(f"The token cache has damaged files, which are made again: {len(damaged)}, such as {first}.")
        return damaged

    def _drop_damaged(self, copies: list[_Copy]) -> list[_Copy]:
        """Returns those of the files that are damaged, and deletes them if it may."""
        with concurrent.futures.ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            checks = threads.map(_is_sound, [self.folder / copy.name for copy in copies])
            progress = tqdm(checks, "Checking the token cache", len(copies), unit="file", delay=2, leave=False)
            damaged = [copy for copy, is_sound in zip(copies, progress, strict=True) if not is_sound]
        for copy in damaged:
            with contextlib.suppress(OSError):
                (self.folder / copy.name).unlink()
        return damaged


def _is_sound(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return path.suffix == f".{hashlib.file_digest(file, 'sha256').hexdigest()[:_CHECKSUM_DIGITS]}"
    return False


def _broadcast(path: Path, size: int, sender: int) -> Iterator[bytes]:
    """Yields the sender's file on every host, by the devices' network. The coordinator would keep all of it."""
    is_sender = jax.process_index() == sender
    for start in range(0, size, _SENT_BYTES):
        content = paths.read_range(path, start, start + _SENT_BYTES) if is_sender else b""
        words = np.frombuffer(content.ljust(_SENT_BYTES, b"\0"), np.uint32)
        yield multihost_utils.broadcast_one_to_all(words, is_source=is_sender).tobytes()[: size - start]


def as_array(content: Any) -> np.ndarray:
    """Returns plain values as an array of bytes, so that they can lie in a file of arrays."""
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def from_array(array: np.ndarray) -> Any:
    """Undoes `as_array`."""
    return json.loads(array.tobytes())
