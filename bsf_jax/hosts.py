"""The processes of a job: how they find each other, agree, and part. With one process, all of it is a plain call.

A host has two numbers, which differ on a TPU pod. `jax.process_index()` follows the devices, and is the one that we
mean by "first" and share work by. The process id is the coordinator's, and process 0 runs the coordinator.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax._src import distributed, xla_bridge  # the coordinator's key-value store has no public name
from jaxlib import _jax

from bsf_jax import accelerators
from bsf_jax.errors import BAD_INPUT, CANCELLED, STOPPED, BsfError, Damaged, cause_of, exit_code_of

_LOOPBACK = "127.0.0.1"
_JOINING_SECONDS = 3600  # a cluster may first have to start a node, and pull the image
_HEARTBEAT_SECONDS = 30  # after which the other hosts give up on one that was killed
_FAREWELL_SECONDS = 5
_COORDINATOR_FAREWELL_SECONDS = 8  # it goes last, since XLA aborts a process that loses it
_PATIENCE_MS = 24 * 3600 * 1000  # for a host that is slow; one that is dead misses its heartbeat
_FAILURE = "bsf/failure"  # the exit code of the first host to fail
# If hosts fail in different ways, the earliest here is raised. Damage is certain only if every host could read.
_ERRORS: dict[str, type[Exception]] = {"bad input": BsfError, "passing fault": OSError, "damage": Damaged}
_rounds = itertools.count()


def join() -> None:
    """Joins the job that a launcher describes in the environment. Nothing is detected unless it says so."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, even with nothing to save
    timeouts: dict[str, Any] = {
        "initialization_timeout": _JOINING_SECONDS,
        "heartbeat_timeout_seconds": _HEARTBEAT_SECONDS,
    }
    if "BSF_COORDINATOR" in os.environ:
        address = os.environ["BSF_COORDINATOR"]
        is_local = address.startswith(f"{_LOOPBACK}:")
        count, index = (os.environ.get(name, "") for name in ("BSF_PROCESSES", "BSF_PROCESS_ID"))
        if not (":" in address and count.isdigit() and index.isdigit() and int(index) < int(count)):
            raise BsfError("BSF_COORDINATOR must be address:port, with BSF_PROCESS_ID from 0 to BSF_PROCESSES - 1.")
        jax.distributed.initialize(
            address,
            int(count),
            int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if is_local else None,
            **timeouts,
        )
        if is_local:  # Gloo would listen on the address of the host's name
            collectives = _jax.make_gloo_tcp_collectives(_client(), hostname=_LOOPBACK)
            xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives))
    else:
        jax.distributed.initialize(**timeouts)
    threading.Thread(target=_follow_failure, daemon=True).start()
    accelerators.start()
    # Gloo and NCCL print to standard output, which is for results.
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace") if is_first() else open(os.devnull, "w")  # noqa: PTH123, SIM115
    os.dup2(2, 1)
    if not is_first():
        logging.getLogger("bsf_jax").setLevel(logging.ERROR)
        os.environ["TQDM_DISABLE"] = "1"


def leave(exit_code: int, message: str) -> NoReturn:
    """Ends the process, without waiting long for hosts that may be stuck in a step that this one will never take.

    After a failure, every host ends with the code of the first to fail, so that a launcher sees the true cause.
    """
    sys.stdout.flush()
    if message and _is_first_to_set(f"bsf/said/{hashlib.sha256(ascii(message).encode()).hexdigest()}"):
        print(message, file=sys.stderr, flush=True)
    if exit_code not in (0, CANCELLED, STOPPED) and not _is_first_to_set(_FAILURE, str(exit_code)):
        exit_code = _first_failure() or exit_code
    if exit_code:
        _exit_soon(exit_code)
    try:
        jax.distributed.shutdown()
    finally:
        os._exit(exit_code)


def is_first() -> bool:
    """Returns whether this is the first host, which writes the job's files and speaks for it."""
    return jax.process_index() == 0


def my_share(items: list[Any]) -> list[Any]:
    """Deals the items out to the hosts, and returns this host's."""
    return items[jax.process_index() :: jax.process_count()]


def gather(work: Callable[[], Any]) -> list[Any]:
    """Does the work on every host, and returns every host's result, through JSON.

    Bad input, a passing fault or damage on any host is raised on all of them, as the same kind of error.
    """
    if jax.process_count() == 1:
        return [work()]
    try:
        outcome = {"result": work()}
    except Damaged as error:
        outcome = {"damage": cause_of(error)}
    except (BsfError, OSError) as error:
        outcome = {"bad input" if exit_code_of(error) == BAD_INPUT else "passing fault": cause_of(error)}
    topic = f"bsf/round-{next(_rounds)}"
    _client().key_value_set(f"{topic}/{jax.process_index():06d}", json.dumps(outcome))
    _client().wait_at_barrier(topic, _PATIENCE_MS)
    outcomes = [json.loads(value) for _, value in sorted(_client().key_value_dir_get(topic))]
    for kind, error_type in _ERRORS.items():
        for outcome in outcomes:
            if kind in outcome:
                raise error_type(outcome[kind])
    return [outcome["result"] for outcome in outcomes]


def on_first(work: Callable[[], Any]) -> Any:
    """Does the work on the first host alone. The others wait, and get its result or its error."""
    return gather(work if is_first() else lambda: None)[0]


def _follow_failure() -> None:
    """Ends this host once another has failed, even if it is stuck in a step that waits for that one."""
    while (exit_code := _first_failure()) is None:
        time.sleep(1)
    _exit_soon(exit_code)


def _first_failure() -> int | None:
    if client := _client():
        with contextlib.suppress(RuntimeError):  # no host has failed, or the coordinator has gone
            return int(client.key_value_try_get(_FAILURE))
    return None


def _exit_soon(exit_code: int) -> None:
    is_coordinator = distributed.global_state.process_id == 0
    seconds = _COORDINATOR_FAREWELL_SECONDS if is_coordinator else _FAREWELL_SECONDS
    threading.Timer(seconds, os._exit, [exit_code]).start()


def _is_first_to_set(key: str, value: str = "") -> bool:
    try:
        if client := _client():
            client.key_value_set(key, value)
    except RuntimeError as error:
        return "ALREADY_EXISTS" not in str(error)
    return True


def _client() -> Any:
    return distributed.global_state.client
