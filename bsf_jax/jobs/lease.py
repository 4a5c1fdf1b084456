"""Keeps two jobs from writing to one folder.

A job holds a lock, where the file system has locks. It also rewrites its status file every few seconds. That heartbeat
shows other machines that the job is alive.
"""

import contextlib
import dataclasses
import errno
import fcntl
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

from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError, Stopped, cause_of
from bsf_jax.formats import files, paths
from bsf_jax.jobs import status as statuses
from bsf_jax.jobs.status import CANCEL, FAILURE, HEARTBEAT_SECONDS, STATUS, Status

_log = logging.getLogger(__name__)
# Two jobs may start at once where there are no locks. After this pause, one finds that its status was overwritten.
_SETTLING_SECONDS = 2
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # from Lustre, from NFS, and from others
_VISIBLE_WITHIN_SECONDS = 70  # NFS may remember a folder's contents for a minute


class Lease:
    """A job's right to write to a folder. Every host has one, and only the first host writes the heartbeat."""

    def __init__(self, folder: Path, status: Status):
        self._folder = folder
        self._status = status
        self._is_first = hosts.is_first()
        self._is_lost = False
        self._has_ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self.is_cancelled = False

    def report(self, **progress: Any) -> None:
        """Sets fields of the job's `Status`. The next heartbeat writes them."""
        self._status = dataclasses.replace(self._status, **progress)

    def check_held(self) -> None:
        """Raises if another job has taken the folder, because it took this job for dead."""
        if self._is_lost:
            raise OSError(f"Another job took over {self._folder} while this one was silent.")

    def _beat(self) -> None:
        """Until the job ends, looks for a request to cancel it, and writes its status."""
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            # A full disk or a lost connection stops the job when it next saves, and with a better message.
            with contextlib.suppress(Exception):
                self.is_cancelled = statuses.read_note(self._folder / CANCEL).get("job") == self._status.job
                self._publish()

    def _publish(self) -> None:
        """Writes the status, unless another job has written its own."""
        if self._is_lost or not self._is_first:
            return
        self._is_lost = statuses.last_written(self._folder).job not in ("", self._status.job)
        if not self._is_lost:
            _write(self._folder, self._status)

    def _end(self, state: str, cause: str = "") -> None:
        """Stops the heartbeat, and writes how the job ended."""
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
    """Holds a folder for this job during a `with` block, and records there how the block ended.

    Args:
        folder: The folder to hold. It is made if it does not exist.
        marker: The name of a file which shows that an earlier start of such a job made the folder.
        outputs: Patterns of the names that the job writes. A folder that holds one, and no marker, is refused.
    """
    with contextlib.ExitStack() as stack:
        fields = hosts.on_first(lambda: vars(_take(folder, marker, outputs, stack)))
        status = Status(**fields)
        lease = Lease(folder, status)
        lease._heart.start()
        try:
            hosts.gather(lambda: _check_shared(folder, status.job))
            yield lease
        except Stopped as stop:
            lease._end(stop.state)
            raise
        except BaseException as error:
            # The first host may learn only that this one has gone, so the cause is left in a file.
            if not hosts.is_first() and isinstance(error, BsfError | OSError):
                with contextlib.suppress(OSError):
                    files.write_json(folder / FAILURE, {"job": status.job, "cause": cause_of(error)})
            lease._end("failed", cause_of(error))
            raise
        lease._end("finished")


def _take(folder: Path, marker: str, outputs: Sequence[str], stack: contextlib.ExitStack) -> Status:
    """Takes the folder, unless a job that is alive holds it. Returns the new job's status."""
    if folder.is_file():
        raise BsfError(f"{folder} is a file, not a folder.")
    paths.make_folder(folder)
    paths.refuse_overwriting(folder, marker, outputs)
    is_locked = _lock(folder, stack)
    before = statuses.last_written(folder)
    # The locks of some cluster file systems hold on one machine only.
    if not is_locked or before.host != socket.gethostname():
        # A container that restarts has the host name and the process id of the one before.
        while (before := statuses.observe(folder, trust_pid=False)).state == "silent":
            _log.info(f"Waiting to see whether the job that held {folder} on {before.host} is dead.")
        if before.state == "running":
            raise _taken(folder)
    status = Status(
        state="running",
        step=before.step,
        steps=before.steps,
        fvu=before.fvu,
        job=uuid.uuid4().hex,
        host=socket.gethostname(),
        pid=os.getpid(),
    )
    _write(folder, status)
    if not is_locked:
        time.sleep(_SETTLING_SECONDS)
        if statuses.last_written(folder).job != status.job:
            raise _taken(folder)
    return status


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Takes a lock that ends with this process. Returns False where there are no locks, as in a bucket.

    There, the `filelock` library would use the file's existence as the lock, and that would outlive a killed job.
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
    """Raises unless this host sees the status that the first host wrote."""
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while statuses.last_written(folder).job != job:
        if time.monotonic() > deadline:
            raise BsfError(f"{socket.gethostname()} does not see the first host's {folder}. All hosts must share it.")
        time.sleep(1)
