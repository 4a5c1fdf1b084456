"""The processes of a job, called hosts: how they find each other, share work, and end together.

With one process, `gather` and `on_first` just call the work, and no coordinator is started.

A host has two numbers, which differ on a TPU pod. `jax.process_index()` follows the devices. It decides which host is
"first", and how work is shared. The process id is given by the launcher, and process 0 runs the coordinator.
"""

import hashlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from bsf_jax.devices import accelerators, coordinator
from bsf_jax.errors import BAD_INPUT, CANCELLED, STOPPED, BsfError, Damaged, cause_of, exit_code_of

_TIMEOUT_SECONDS: dict[str, Any] = {
    "initialization_timeout": 3600,  # a cluster may first have to start a node, and pull the image
    "heartbeat_timeout_seconds": 30,  # after this, the other hosts give up on one that was killed
}
_FAREWELL_SECONDS = 5
_COORDINATOR_FAREWELL_SECONDS = 8  # it goes last, since XLA aborts a process that loses it
_FAILURE_KEY = "bsf/failure"  # holds the exit code of the first host to fail
# If hosts fail in different ways, the earliest here is raised. Damage is certain only if every host could read.
_ERRORS: dict[str, type[Exception]] = {"bad input": BsfError, "passing fault": OSError, "damage": Damaged}


def join() -> None:
    """Joins the job that a launcher describes in the environment, and starts the devices."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, even with nothing to save
    if "BSF_COORDINATOR" in os.environ:
        _connect(os.environ["BSF_COORDINATOR"])
    else:  # the launcher asked JAX to detect the cluster
        jax.distributed.initialize(**_TIMEOUT_SECONDS)
    threading.Thread(target=_exit_after_any_failure, daemon=True).start()
    accelerators.start()
    _let_only_the_first_host_print()


def leave(exit_code: int, message: str) -> NoReturn:
    """Ends the process, and prints the message unless another host has printed the same.

    It does not wait long for the others, which may be stuck in a step that this host will never take. After a failure,
    every host ends with the code of the first to fail, so that a launcher sees the true cause.
    """
    sys.stdout.flush()
    digest = hashlib.sha256(ascii(message).encode()).hexdigest()
    if message and coordinator.set_if_first(f"bsf/said/{digest}"):
        print(message, file=sys.stderr, flush=True)
    has_failed = exit_code not in (0, CANCELLED, STOPPED)
    if has_failed and not coordinator.set_if_first(_FAILURE_KEY, str(exit_code)):
        exit_code = int(coordinator.get(_FAILURE_KEY) or exit_code)
    if exit_code:
        _exit_soon(exit_code)
    try:
        jax.distributed.shutdown()
    finally:
        os._exit(exit_code)


def is_first() -> bool:
    """Returns whether this is the first host, which writes the job's files and prints its results."""
    return jax.process_index() == 0


def my_share(items: list[Any]) -> list[Any]:
    """Deals the items out to the hosts in turn, and returns this host's."""
    return items[jax.process_index() :: jax.process_count()]


def gather(work: Callable[[], Any]) -> list[Any]:
    """Does the work on every host, and returns every host's result. The results travel as JSON.

    Bad input, a passing fault or damage on any host is raised on all of them, as the same kind of error.
    """
    if jax.process_count() == 1:
        return [work()]
    messages = coordinator.exchange(json.dumps(_outcome_of(work)))
    outcomes = [json.loads(message) for message in messages]
    for kind, error_type in _ERRORS.items():
        for outcome in outcomes:
            if kind in outcome:
                raise error_type(outcome[kind])
    return [outcome["result"] for outcome in outcomes]


def on_first(work: Callable[[], Any]) -> Any:
    """Does the work on the first host alone. The others wait, and get its result or its error."""
    return gather(work if is_first() else lambda: None)[0]


def _connect(address: str) -> None:
    """Connects to the coordinator at `address:port`, without looking for a cluster."""
    count = os.environ.get("BSF_PROCESSES", "")
    process_id = os.environ.get("BSF_PROCESS_ID", "")
    if not (":" in address and count.isdigit() and process_id.isdigit() and int(process_id) < int(count)):
        raise BsfError("BSF_COORDINATOR must be address:port, with BSF_PROCESS_ID from 0 to BSF_PROCESSES - 1.")
    is_local = address.startswith(f"{coordinator.LOOPBACK}:")
    jax.distributed.initialize(
        address,
        int(count),
        int(process_id),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if is_local else None,
        **_TIMEOUT_SECONDS,
    )
    if is_local:
        coordinator.keep_cpu_collectives_on_loopback()


def _let_only_the_first_host_print() -> None:
    if is_first():
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    else:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        logging.getLogger("bsf_jax").setLevel(logging.ERROR)
        os.environ["TQDM_DISABLE"] = "1"
    os.dup2(2, 1)  # Gloo and NCCL print to standard output, which is for results


def _outcome_of(work: Callable[[], Any]) -> dict[str, Any]:
    """Returns the work's result under "result", or the cause of its error under one of the names in `_ERRORS`."""
    try:
        return {"result": work()}
    except Damaged as error:
        return {"damage": cause_of(error)}
    except (BsfError, OSError) as error:
        kind = "bad input" if exit_code_of(error) == BAD_INPUT else "passing fault"
        return {kind: cause_of(error)}


def _exit_after_any_failure() -> None:
    """Ends this host once another has failed, even if it is stuck in a step that waits for that one."""
    while (exit_code := coordinator.get(_FAILURE_KEY)) is None:
        time.sleep(1)
    _exit_soon(int(exit_code))


def _exit_soon(exit_code: int) -> None:
    seconds = _COORDINATOR_FAREWELL_SECONDS if coordinator.runs_here() else _FAREWELL_SECONDS
    threading.Timer(seconds, os._exit, [exit_code]).start()
