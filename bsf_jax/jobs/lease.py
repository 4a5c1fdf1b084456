"""A job's hold on its folder: a lock where the file system has them, and a heartbeat that other machines can see."""

import contextlib
import dataclasses
import errno
import fcntl
import fnmatch
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bsf_jax import hosts
from bsf_jax.errors import BsfError, Stopped, cause_of
from bsf_jax.formats import files, paths
from bsf_jax.jobs import status as statuses
from bsf_jax.jobs.status import CANCEL, FAILURE, HEARTBEAT_SECONDS, STATUS, Status

_log = logging.getLogger(__name__)
_SETTLING_SECONDS = 2  # of two jobs that start at once with no lock, the earlier then finds the other's name
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # from Lustre, from NFS, and from others
_VISIBLE_WITHIN_SECONDS = 70  # NFS may remember a folder's contents for a minute


class Lease:
    """Every host has one. Only the first host's is written to the folder."""

    def __init__(self, folder: Path, status: Status):
        self._folder = folder
        self._status = status
        self._is_first = hosts.is_first()
        self._is_lost = False
        self._has_ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self.is_cancelled = False

    def report(self, **progress: Any) -> None:
        """Sets fields of `Status`, for the next heartbeat."""
        self._status = dataclasses.replace(self._status, **progress)

    def check_held(self) -> None:
        if self._is_lost:
            raise OSError(f"Another job took over {self._folder} while this one was silent.")

    def _beat(self) -> None:
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            # A full disk or a lost connection stops the job when it next saves, and with a better message.
            with contextlib.suppress(Exception):
                self.is_cancelled = statuses.read_note(self._folder / CANCEL).get("job") == self._status.job
                self._publish()

    def _publish(self) -> None:
        if self._is_first and not self._is_lost:
            self._is_lost = statuses.last_written(self._folder).job not in ("", self._status.job)
            if not self._is_lost:
                _write(self._folder, self._status)

    def _end(self, state: str, cause: str = "") -> None:
        self._has_ended.set()
        self._heart.join()
        self.report(state=state, cause=cause)
        try:
            self._publish()
        except OSError:
            if not paths.is_remote(self._folder):  # on a full disk, the file's own block can still be rewritten
                with contextlib.suppress(OSError):
                    (self._folder / STATUS).write_text(json.dumps(vars(self._status)))


@contextlib.contextmanager
def claim(folder: Path, marker: str, outputs: Sequence[str]) -> Iterator[Lease]:
    """Takes a folder for this job. Unless the file `marker` shows it to be ours, it may hold none of `outputs`."""
    with contextlib.ExitStack() as stack:
        status = Status(**hosts.on_first(lambda: vars(_take(folder, marker, outputs, stack))))
        lease = Lease(folder, status)
        lease._heart.start()
        try:
            hosts.gather(lambda: _check_shared(folder, status.job))
            yield lease
        except Stopped as stop:
            lease._end(stop.state)
            raise
        except BaseException as error:
            # The first host may learn only that this one has gone.
            if not hosts.is_first() and isinstance(error, BsfError | OSError):
                with contextlib.suppress(OSError):
                    files.write_json(folder / FAILURE, {"job": status.job, "cause": cause_of(error)})
            lease._end("failed", cause_of(error))
            raise
        lease._end("finished")


def _take(folder: Path, marker: str, outputs: Sequence[str], stack: contextlib.ExitStack) -> Status:
    if folder.is_file():
        raise BsfError(f"{folder} is a file, not a folder.")
    paths.make_folder(folder)
    names = paths.names_in(folder)
    strangers = [name for pattern in outputs for name in fnmatch.filter(names, pattern)]
    if strangers and marker not in names:
        raise BsfError(f"{folder} already holds {min(strangers)}, which would be overwritten. Choose another folder.")
    is_locked = _lock(folder, stack)
    before = statuses.last_written(folder)
    # The locks of some cluster file systems hold on one machine only.
    if not is_locked or before.host != socket.gethostname():
        # A container that restarts has the host name and the process id of the one before.
        while (before := statuses.observe(folder, trust_pid=False)).state == "silent":
            _log.info(f"Waiting to see whether the job that held {folder} on {before.host} is dead.")
        if before.state == "running":
            raise _taken(folder)
    status = Status("running", before.step, before.steps, fvu=before.fvu)
    status.job, status.host, status.pid = uuid.uuid4().hex, socket.gethostname(), os.getpid()
    _write(folder, status)
    if not is_locked:
        time.sleep(_SETTLING_SECONDS)
        if statuses.last_written(folder).job != status.job:
            raise _taken(folder)
    return status


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Takes a lock that ends with this process. Returns False where there are none, as in a bucket.

    It is not `filelock`, which would then use the file's existence as the lock, and so let it outlive a killed job.
    """
    if paths.is_remote(folder):
        return False
    file = stack.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(folder) from None
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child would keep it past the file's closing
    return True


def _taken(folder: Path) -> BsfError:
    holder = statuses.last_written(folder)
    return BsfError(
        f"Another job is writing to {folder}: process {holder.pid} on {holder.host}. `bsf cancel` stops it."
    )


def _write(folder: Path, status: Status) -> None:
    files.write_json(folder / STATUS, vars(status) | {"updated": time.time()}, durable=False)


def _check_shared(folder: Path, job: str) -> None:
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while statuses.last_written(folder).job != job:
        if time.monotonic() > deadline:
            raise BsfError(f"{socket.gethostname()} does not see the first host's {folder}. All hosts must share it.")
        time.sleep(1)
