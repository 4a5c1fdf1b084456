"""The coordinator that JAX runs for a job of several hosts. Hosts pass small messages through its key-value store.

JAX has no public name for that store, so this file uses private ones. They are imported only when a function here is
called, and a job of one process calls none.
"""

import contextlib
import itertools
from typing import Any

import jax

LOOPBACK = "127.0.0.1"
_PATIENCE_MS = 24 * 3600 * 1000  # for a host that is slow; one that is dead misses its heartbeat
_rounds = itertools.count()


def exchange(message: str) -> list[str]:
    """Sends this host's message, waits for all the other hosts, and returns every message in the hosts' order."""
    client = _state().client
    topic = f"bsf/round-{next(_rounds)}"
    client.key_value_set(f"{topic}/{jax.process_index():06d}", message)
    client.wait_at_barrier(topic, _PATIENCE_MS)
    return [value for _, value in sorted(client.key_value_dir_get(topic))]


def set_if_first(key: str, value: str = "") -> bool:
    """Sets a key unless another host has set it. Returns False only if another host has."""
    try:
        if client := _state().client:
            client.key_value_set(key, value)
    except RuntimeError as error:
        return "ALREADY_EXISTS" not in str(error)
    return True


def get(key: str) -> str | None:
    """Returns a key's value, or None if no host has set it or the coordinator has gone."""
    if client := _state().client:
        with contextlib.suppress(RuntimeError):
            return client.key_value_try_get(key)
    return None


def runs_here() -> bool:
    """Returns whether this process runs the coordinator."""
    return _state().process_id == 0


def keep_cpu_collectives_on_loopback() -> None:
    """Makes Gloo, which joins the CPU devices of several processes, listen on loopback and not on the network."""
    from jax._src import xla_bridge
    from jaxlib import _jax

    collectives = _jax.make_gloo_tcp_collectives(_state().client, hostname=LOOPBACK)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives))


def _state() -> Any:
    from jax._src import distributed

    return distributed.global_state
