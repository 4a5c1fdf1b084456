"""What a job says of itself in its folder, and how a reader tells whether it still lives."""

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
FAILURE = ".failure.json"  # from a host other than the first
CANCEL = ".cancel.json"
HEARTBEAT_SECONDS = 3
DEAD_AFTER_SECONDS = 30
_LISTENING_SECONDS = 3 * HEARTBEAT_SECONDS
_POLL_SECONDS = 0.5


@dataclasses.dataclass
class Status:
    state: str = "pending"  # or running, silent, dead, stopped, cancelled, failed, finished
    step: int | None = None  # of a harvest: shards
    steps: int | None = None
    tokens_per_second: float | None = None
    fvu: float | None = None  # held-out once the run has finished, and of training until then
    seconds_left: float | None = None
    cause: str = ""
    job: str = ""  # new at each start
    host: str = ""
    pid: int = 0
    updated: float = 0

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "silent")


def read_note(path: Path) -> dict[str, Any]:
    """These files are not synced to disk, so a power cut may leave one empty."""
    try:
        return files.read_json(path)
    except (FileNotFoundError, NotADirectoryError, Damaged):
        return {}


def last_written(folder: Path) -> Status:
    note = read_note(folder / STATUS)
    return Status(**{field.name: note[field.name] for field in dataclasses.fields(Status) if field.name in note})


def observe(folder: Path, trust_pid: bool = True) -> Status:
    """A job counts as running only if its heartbeat is seen to move, or it is recent and its process is seen here."""
    status = last_written(folder)
    deadline = time.monotonic() + _LISTENING_SECONDS
    while status.state == "running":
        is_here = status.host == socket.gethostname()
        if time.time() - status.updated > DEAD_AFTER_SECONDS or (is_here and not _exists(status.pid)):
            status.state, status.cause = "dead", f"It was killed, or its machine went down ({status.host})."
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
        status.state, status.cause = "failed", failure["cause"]
    if status.state != "running":
        status.tokens_per_second = status.seconds_left = None
    return status


def observe_all(folders: Sequence[Path]) -> list[Status]:
    with concurrent.futures.ThreadPoolExecutor(256) as pool:  # each may listen for some seconds
        return list(pool.map(observe, folders))


def request_cancel(folder: Path, status: Status) -> None:
    """It names the job, so that it never stops a later one."""
    files.write_json(folder / CANCEL, {"job": status.job})


def _exists(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
