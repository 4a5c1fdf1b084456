"""The processes of a job: how they find each other, agree, and part. With one process, all of it is a plain call."""

import hashlib
import itertools
import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax._src import distributed, xla_bridge  # the coordinator's key-value store has no public name
from jaxlib import _jax

from bsf_jax.errors import BsfError

_LOOPBACK = "127.0.0.1"
_HEARTBEAT_SECONDS = 30  # after which the other hosts give up on one that was killed
_FAREWELL_SECONDS = 5
_PATIENCE_MS = 24 * 3600 * 1000  # for a host that is slow; one that is dead misses its heartbeat
_rounds = itertools.count()


def join() -> None:
    """Joins the job that a launcher describes in the environment. Nothing is detected unless it says so."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, even with nothing to save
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
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
        if is_local:  # Gloo would listen on the address of the host's name
            collectives = _jax.make_gloo_tcp_collectives(_client(), hostname=_LOOPBACK)
            xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives))
    else:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    # Gloo and NCCL print to standard output, which is for results.
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace") if is_first() else open(os.devnull, "w")  # noqa: PTH123, SIM115
    os.dup2(2, 1)
    if not is_first():
        logging.getLogger("bsf_jax").setLevel(logging.ERROR)
        os.environ["TQDM_DISABLE"] = "1"


def leave(exit_code: int, message: str) -> NoReturn:
    """Ends the process, without waiting long for hosts that may be stuck in a step that this one will never take."""
    sys.stdout.flush()
    if message and _is_first_to_say(message):
        print(message, file=sys.stderr, flush=True)
    if exit_code:
        threading.Timer(_FAREWELL_SECONDS, os._exit, [exit_code]).start()
    try:
        jax.distributed.shutdown()
    finally:
        os._exit(exit_code)


def is_first() -> bool:
    """The first host writes the job's files, and speaks for it."""
    return jax.process_index() == 0


def my_share(items: list[Any]) -> list[Any]:
    return items[jax.process_index() :: jax.process_count()]


def gather(work: Callable[[], Any]) -> list[Any]:
    """Every host calls it, and gets every host's result, through JSON. A `BsfError` on any host is raised on all."""
    if jax.process_count() == 1:
        return [work()]
    try:
        outcome = {"result": work()}
    except (BsfError, OSError) as error:
        outcome = {"error": str(error)}
    topic = f"bsf/round-{next(_rounds)}"
    _client().key_value_set(f"{topic}/{jax.process_index():06d}", json.dumps(outcome))
    _client().wait_at_barrier(topic, _PATIENCE_MS)
    outcomes = [json.loads(value) for _, value in sorted(_client().key_value_dir_get(topic))]
    for outcome in outcomes:
        if "error" in outcome:
            raise BsfError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_first(work: Callable[[], Any]) -> Any:
    """Only the first host does the work. The others wait, and get its result or its error."""
    return gather(work if is_first() else lambda: None)[0]


def _is_first_to_say(message: str) -> bool:
    try:
        _client().key_value_set(f"bsf/said/{hashlib.sha256(ascii(message).encode()).hexdigest()}", "")
    except RuntimeError as error:
        return "ALREADY_EXISTS" not in str(error)
    return True


def _client() -> Any:
    return distributed.global_state.client
