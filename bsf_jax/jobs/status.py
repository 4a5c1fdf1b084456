"""The status file in a job's folder, and how a reader tells from it whether the job is alive."""

import concurrent.futures
import dataclasses
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from bsf_jax.errors import Damaged
from bsf_jax.formats import files

STATUS = ".status.json"
FAILURE = ".failure.json"  # the cause, if a host other than the first has failed
CANCEL = ".cancel.json"  # a request from `bsf cancel`
HEARTBEAT_SECONDS = 3
DEAD_AFTER_SECONDS = 30
_LISTENING_SECONDS = 3 * HEARTBEAT_SECONDS
_POLL_SECONDS = 0.5


@dataclasses.dataclass
class Status:
    """A job's state and progress."""

    state: str = "pending"  # or running, silent, dead, stopped, cancelled, failed, finished
    step: int | None = None  # a harvest counts shards
    steps: int | None = None
    tokens_per_second: float | None = None
    fvu: float | None = None  # held-out once the run has finished, and of training until then
    seconds_left: float | None = None
    cause: str = ""
    job: str = ""  # an id that is new at each start
    host: str = ""
    pid: int = 0
    updated: float = 0  # the time of the last heartbeat

    @property
    def is_alive(self) -> bool:
        """Whether the job is running, or may be."""
        return self.state in ("running", "silent")

    @property
    def has_ended(self) -> bool:
        """Whether the job is neither alive nor waiting to begin."""
        return not self.is_alive and self.state != "pending"


def read_note(path: Path) -> dict[str, Any]:
    """Reads one of the job's small JSON files. Returns {} if it is missing, or if a power cut left it empty."""
    try:
        return files.read_json(path)
    except (FileNotFoundError, NotADirectoryError, Damaged):
        return {}


def last_written(folder: Path) -> Status:
    """Returns the status as the job last wrote it, without checking that the job is still alive."""
    note = read_note(folder / STATUS)
    return Status(**{field.name: note[field.name] for field in dataclasses.fields(Status) if field.name in note})


def observe(folder: Path, trust_pid: bool = True) -> Status:
    """Returns the status of the job in a folder, after checking whether it is alive. That may take some seconds.

    A job counts as running only if its heartbeat is seen to move. With `trust_pid`, it is also enough that its last
    heartbeat is recent and its process exists on this machine.
    """
    status = last_written(folder)
    deadline = time.monotonic() + _LISTENING_SECONDS
    while status.state == "running":
        is_here = status.host == socket.gethostname()
        if time.time() - status.updated > DEAD_AFTER_SECONDS or (is_here and not _exists(status.pid)):
            status.state = "dead"
            status.cause = f"It was killed, or its machine went down ({status.host})."
        elif is_here and trust_pid:
            break
        elif time.monotonic() > deadline:
            status.state = "silent"
        else:
            time.sleep(_POLL_SECONDS)
            if (later := last_written(folder)).updated != status.updated:
                status = later
                break
    failure = read_note(folder / FAILURE)
    if failure.get("job") == status.job and status.state != "finished":
        status.state = "failed"
        status.cause = failure["cause"]
    if status.state != "running":
        status.tokens_per_second = None
        status.seconds_left = None
    return status


def observe_all(folders: Sequence[Path]) -> list[Status]:
    """Observes the folders at the same time, since each may take some seconds."""
    with concurrent.futures.ThreadPoolExecutor(256) as pool:
        return list(pool.map(observe, folders))


def _exists(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
