"""Runs a job as processes on this machine, which talk over loopback."""

import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from bsf_jax.errors import BAD_INPUT, CANCELLED, CRASHED, PASSING_FAULT, STOPPED

THIS_BSF = (sys.executable, "-P", "-m", "bsf_jax")  # -P keeps the working directory off the import path
_TIED = "BSF_TIED_TO_STDIN"
_FINAL_EXITS = (0, BAD_INPUT, CANCELLED, STOPPED)
_ORDERLY_EXITS = (*_FINAL_EXITS, PASSING_FAULT)
_FIRST_PAUSE_SECONDS = 2  # for a fault to pass. It doubles with each restart.
_LONGEST_PAUSE_SECONDS = 60
_GRACE_SECONDS = 20  # for the others, once one process has ended in order
_log = logging.getLogger(__name__)


def run_locally(commands: Sequence[list[str]], processes: int, restarts: int) -> int:
    """Runs each command of `bsf` in turn, past any that fails. Returns the last exit code that is not 0."""
    signals: list[int] = []
    handlers = {n: signal.signal(n, lambda n, _: signals.append(n)) for n in (signal.SIGTERM, signal.SIGINT)}
    worst = 0
    try:
        for command in commands:
            code = _run_with_restarts(command, processes, restarts, signals)
            worst = (code if code in _ORDERLY_EXITS else CRASHED) or worst
            if code == STOPPED or signals:
                return STOPPED if code or command is not commands[-1] else worst
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return worst


def as_script(commands: Sequence[list[str]], processes: int) -> str:
    """What `run_locally` starts, with a port that is free now."""
    lines = []
    for command in commands:
        for variables in _environments(processes):
            settings = [f"{name}={value}" for name, value in variables.items()]
            lines.append(shlex.join(["env", *settings, *THIS_BSF, *command]) + " &")
        lines.append("wait")
    return "\n".join(lines)


def end_with_launcher() -> None:
    """Called in a process of the job. Even a launcher that is killed outright closes the pipe."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TIED, None):
        threading.Thread(target=watch, daemon=True).start()


def _environments(processes: int) -> list[dict[str, str]]:
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"BSF_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "BSF_PROCESSES": str(processes)}
    return [job | {"BSF_PROCESS_ID": str(i), "JAX_LOCAL_DEVICE_IDS": str(i)} for i in range(processes)]


def _run_with_restarts(command: list[str], processes: int, restarts: int, signals: list[int]) -> int:
    for restart in range(restarts + 1):
        code = _run_once(command, processes, signals)
        if code in _FINAL_EXITS:
            break
        if code == PASSING_FAULT:
            cause = "met a fault that may pass"
        elif code < 0:
            cause = f"was killed by {signal.Signals(-code).name}"
        else:
            cause = f"crashed with code {code}"
        if restart == restarts:
            _log.warning(f"A process {cause}. No restart is left.")
            break
        _log.warning(f"A process {cause}. Restart {restart + 1} of {restarts}.")
        if code == PASSING_FAULT:
            until = time.monotonic() + min(_FIRST_PAUSE_SECONDS * 2**restart, _LONGEST_PAUSE_SECONDS)
            while time.monotonic() < until and not signals:
                time.sleep(0.05)
        if signals:
            return STOPPED
    return code


def _run_once(command: list[str], processes: int, signals: list[int]) -> int:
    # In their own session, so that Ctrl-C reaches them only as the request to save that is passed on here.
    children = [
        subprocess.Popen(
            [*THIS_BSF, *command],
            env=os.environ | variables | {_TIED: "1"},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        for variables in _environments(processes)
    ]
    try:
        codes = _supervise(children, signals)
    finally:
        for child in children:
            child.kill()
            child.communicate()
    if all(code == 0 for code in codes):
        return 0
    if signals or -signal.SIGTERM in codes:  # it came before there was anything to save
        return STOPPED
    return next((code for code in _ORDERLY_EXITS[1:] if code in codes), None) or min(filter(None, codes))


def _supervise(children: list[subprocess.Popen[bytes]], signals: list[int]) -> list[int]:
    """Waits until the job is over, and returns the codes of the processes that ended by themselves."""
    deadline, has_passed_on = float("inf"), False
    while True:
        codes = [code for child in children if (code := child.poll()) is not None]
        is_broken = any(code not in _ORDERLY_EXITS for code in codes) or signals.count(signal.SIGINT) > 1
        if len(codes) == len(children) or is_broken or time.monotonic() > deadline:
            return codes or [STOPPED]
        if codes:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if signals and not has_passed_on:
            has_passed_on = True
            for child in children:
                child.terminate()
        time.sleep(0.05)
