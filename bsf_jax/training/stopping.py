"""Turns a signal or a cancellation, on any host, into one step at which every host stops."""

import collections
import signal
import threading
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from bsf_jax.errors import Cancelled, Stopped
from bsf_jax.jobs.lease import Lease
from bsf_jax.mesh import BY_DEVICE, REPLICATED
from bsf_jax.training.progress import STEPS_IN_FLIGHT

_VERDICTS = (None, Stopped, Cancelled)  # the later wins


class StopRequests:
    def __init__(self, mesh: Mesh, leases: Sequence[Lease]):
        self._leases, self._is_signalled = leases, False
        self._handlers: dict[int, Any] = {}
        self._by_device = NamedSharding(mesh, BY_DEVICE)
        self._count = jax.jit(lambda votes: votes.max(0), out_shardings=NamedSharding(mesh, REPLICATED))
        self._counts: collections.deque[jax.Array] = collections.deque()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def poll(self) -> list[type[Stopped] | None]:
        """For each run, how it is to end now, if at all. Every host calls it at every step, and hears the same."""
        votes = np.array([2 if lease.is_cancelled else self._is_signalled for lease in self._leases], np.int32)
        if jax.process_count() > 1:
            local = np.tile(votes, (len(self._by_device.addressable_devices), 1))
            self._counts.append(self._count(jax.make_array_from_process_local_data(self._by_device, local)))
            votes = np.asarray(self._counts.popleft()) if len(self._counts) > STEPS_IN_FLIGHT else 0 * votes
        return [_VERDICTS[vote] for vote in votes]

    def _note(self, *_: object) -> None:
        self._is_signalled = True
        signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])  # a second Ctrl-C does not wait
