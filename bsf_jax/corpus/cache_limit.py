"""Keeps the token cache within its size limit, by deleting the corpora that have gone unused for longest.

A job shows that it uses a corpus by a file of its own in that folder, which it touches every minute. A lock would not
do, since the locks of some cluster file systems hold on one machine only.
"""

import contextlib
import logging
import os
import shutil
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
VARIABLE = "BSF_TOKEN_CACHE_GB"
_DEFAULT_GIGABYTES = 50  # room for a sample of 2^32 tokens
_JOBS = ".bsf-jobs"  # only a folder that has this subfolder is ever deleted
_DELETED = ".bsf-deleted-"
_HEARTBEAT_SECONDS = 60
_DEAD_AFTER_SECONDS = 900


class InUse:
    """Protects a corpus's folder from deletion, for as long as this object lives."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._heartbeat = folder / _JOBS / uuid.uuid4().hex
        has_ended = threading.Event()
        threading.Thread(target=_beat, args=(self._heartbeat, has_ended), daemon=True).start()
        weakref.finalize(self, _end, self._heartbeat, has_ended)
        with contextlib.suppress(OSError):  # a read-only cache may hold all that the job needs
            self.mark()

    def mark(self) -> None:
        """Makes the folder, if it is missing, and shows that it is in use."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's text
        self._heartbeat.parent.mkdir(exist_ok=True)
        self._heartbeat.touch()


class _Corpus(NamedTuple):
    last_used: float
    folder: Path
    size: int


def make_room(root: Path, needed: int) -> None:
    """Deletes corpora until `needed` more bytes fit within the limit, or until all that are left are in use."""
    for folder in root.glob(f"{_DELETED}*"):  # a job was killed while it deleted these
        shutil.rmtree(folder, ignore_errors=True)
    corpora = _corpora_in(root)
    excess = needed + sum(corpus.size for corpus in corpora) - _limit_bytes()
    for corpus in sorted(corpora):
        if excess > 0 and _delete_unless_in_use(corpus.folder):
            excess -= corpus.size
            _log.info(
                f"Deleted {tqdm.format_sizeof(corpus.size, 'B')} of tokenized text from {corpus.folder}, "
                f"to keep the cache within {_limit_bytes() / 1e9:g} GB. {VARIABLE} sets that limit."
            )


def _limit_bytes() -> float:
    setting = os.environ.get(VARIABLE) or _DEFAULT_GIGABYTES
    with contextlib.suppress(ValueError):
        if float(setting) >= 0:
            return 1e9 * float(setting)
    raise BsfError(f"{VARIABLE} must be a number of gigabytes, such as {_DEFAULT_GIGABYTES}, not {setting!r}.")


def _corpora_in(root: Path) -> list[_Corpus]:
    corpora = []
    for folder in root.iterdir():
        # It may be no corpus, or another user's, or one that another job is deleting.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            last_used = max([(folder / _JOBS).stat().st_mtime, *_heartbeats(folder)])
            size = sum(path.stat().st_size for path in folder.glob("[!.]*"))
            corpora.append(_Corpus(last_used, folder, size))
    return corpora


def _heartbeats(folder: Path) -> list[float]:
    """Returns when each job that uses the folder, or was killed while it did, last showed that it was alive."""
    times = []
    for path in (folder / _JOBS).iterdir():
        with contextlib.suppress(FileNotFoundError):  # the job has just ended
            times.append(path.stat().st_mtime)
    return times


def _delete_unless_in_use(folder: Path) -> bool:
    """Renames the folder first, so that no job starts on one that is half deleted. Returns whether it is gone."""
    try:
        if max(_heartbeats(folder), default=0) > time.time() - _DEAD_AFTER_SECONDS:
            return False
        shutil.rmtree(folder.rename(folder.with_name(_DELETED + uuid.uuid4().hex)), ignore_errors=True)
    except PermissionError:  # it is another user's
        return False
    except FileNotFoundError:  # another job was quicker
        pass
    return True


def _beat(heartbeat: Path, has_ended: threading.Event) -> None:
    while not has_ended.wait(_HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            heartbeat.touch()


def _end(heartbeat: Path, has_ended: threading.Event) -> None:
    has_ended.set()
    with contextlib.suppress(OSError):
        heartbeat.unlink()
