"""Runs a job as processes on this machine, and restarts it after a fault. The processes talk over loopback."""

import contextlib
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from bsf_jax.errors import BAD_INPUT, CANCELLED, CRASHED, PASSING_FAULT, STOPPED

THIS_BSF = (sys.executable, "-P", "-m", "bsf_jax")  # -P keeps the working directory off the import path
_TIED = "BSF_TIED_TO_STDIN"  # set for a process that must end when its standard input closes
_FINAL_EXITS = (0, BAD_INPUT, CANCELLED, STOPPED)  # these are never followed by a restart
_ORDERLY_EXITS = (*_FINAL_EXITS, PASSING_FAULT)  # any other is a crash
_FIRST_PAUSE_SECONDS = 2  # the wait for a fault to pass, which doubles with each restart
_LONGEST_PAUSE_SECONDS = 60
_GRACE_SECONDS = 20  # the wait for the other processes, once one has ended without a crash
_log = logging.getLogger(__name__)


def run_locally(commands: Sequence[list[str]], processes: int, restarts: int) -> int:
    """Runs commands of `bsf` in turn, and goes on if one fails. Returns the last exit code that is not 0, or else 0.

    Args:
        commands: The arguments of `bsf`, for each command.
        processes: How many processes run each command together.
        restarts: How many times a command is started again after a passing fault or a crash.
    """
    last_failure = 0
    with _catching_signals() as signals:
        for command in commands:
            code = _run_with_restarts(command, processes, restarts, signals)
            is_all_done = code == 0 and command is commands[-1]
            if code == STOPPED or (signals and not is_all_done):
                return STOPPED
            if code:
                last_failure = code if code in _ORDERLY_EXITS else CRASHED
    return last_failure


def as_script(commands: Sequence[list[str]], processes: int) -> str:
    """Returns a shell script that starts what `run_locally` would, on a port that is free now."""
    lines = []
    for command in commands:
        for variables in _environments(processes):
            settings = [f"{name}={value}" for name, value in variables.items()]
            lines.append(shlex.join(["env", *settings, *THIS_BSF, *command]) + " &")
        lines.append("wait")
    return "\n".join(lines)


def end_with_launcher() -> None:
    """Makes this process end when its launcher does, if `run_locally` started it.

    It watches the pipe on its standard input, which closes even if the launcher is killed.
    """

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_TIED, None):
        threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Yields a list that collects each SIGTERM and Ctrl-C, in place of their usual effect."""
    signals: list[int] = []
    earlier_handlers = {}
    for number in (signal.SIGTERM, signal.SIGINT):
        earlier_handlers[number] = signal.signal(number, lambda caught, _: signals.append(caught))
    try:
        yield signals
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _environments(processes: int) -> list[dict[str, str]]:
    """Returns the variables by which each process finds the others, and takes its own GPU."""
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    job = {"BSF_COORDINATOR": f"127.0.0.1:{free_port}", "BSF_PROCESSES": str(processes)}
    return [job | {"BSF_PROCESS_ID": str(i), "JAX_LOCAL_DEVICE_IDS": str(i)} for i in range(processes)]


def _run_with_restarts(command: list[str], processes: int, restarts: int, signals: list[int]) -> int:
    for restart in range(restarts + 1):
        code = _run_once(command, processes, signals)
        if code in _FINAL_EXITS:
            break
        if restart == restarts:
            _log.warning(f"{_describe_failure(code)} No restart is left.")
            break
        _log.warning(f"{_describe_failure(code)} Restart {restart + 1} of {restarts}.")
        if code == PASSING_FAULT:
            until = time.monotonic() + min(_FIRST_PAUSE_SECONDS * 2**restart, _LONGEST_PAUSE_SECONDS)
            while time.monotonic() < until and not signals:
                time.sleep(0.05)
        if signals:
            return STOPPED
    return code


def _describe_failure(code: int) -> str:
    if code == PASSING_FAULT:
        return "A process met a fault that may pass."
    if code < 0:
        return f"A process was killed by {signal.Signals(-code).name}."
    return f"A process crashed with code {code}."


def _run_once(command: list[str], processes: int, signals: list[int]) -> int:
    """Starts the processes of one job, waits for them, and returns the exit code that best says how it ended."""
    # They get their own session, so that Ctrl-C reaches only this launcher. It then asks them to save.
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
    if signals or -signal.SIGTERM in codes:  # SIGTERM kills a process that has nothing to save yet
        return STOPPED
    for code in (BAD_INPUT, CANCELLED, STOPPED, PASSING_FAULT):  # one of these may have made the others crash
        if code in codes:
            return code
    return min(code for code in codes if code)


def _supervise(children: list[subprocess.Popen[bytes]], signals: list[int]) -> list[int]:
    """Waits until the job is over, and returns the codes of the processes that ended by themselves."""
    deadline = float("inf")
    has_asked_to_save = False
    while True:
        codes = [code for child in children if (code := child.poll()) is not None]
        has_crashed = any(code not in _ORDERLY_EXITS for code in codes)
        has_second_ctrl_c = signals.count(signal.SIGINT) > 1
        if len(codes) == len(children) or has_crashed or has_second_ctrl_c or time.monotonic() > deadline:
            return codes or [STOPPED]
        if codes:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if signals and not has_asked_to_save:
            has_asked_to_save = True
            for child in children:
                child.terminate()
        time.sleep(0.05)
