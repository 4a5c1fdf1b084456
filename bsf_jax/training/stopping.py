"""Turns what one host notices, such as a signal or the time, into one step at which every host stops or saves."""

import collections
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from bsf_jax.devices.mesh import BY_DEVICE, REPLICATED
from bsf_jax.errors import Cancelled, Stopped
from bsf_jax.formats.paths import PathLike
from bsf_jax.jobs.lease import Lease
from bsf_jax.training.progress import STEPS_IN_FLIGHT

_VERDICTS = (None, Stopped, Cancelled)  # the later wins
_STEPS_BETWEEN_CLOCK_VOTES = 4  # more than STEPS_IN_FLIGHT, so that the last vote is counted by the next


class Ballot:
    """Finds the highest of the hosts' votes, on the devices. The result is read later, so that nothing waits for it."""

    def __init__(self, mesh: Mesh, delay: int):
        self._delay = delay
        self._by_device = NamedSharding(mesh, BY_DEVICE)
        self._count = jax.jit(lambda votes: votes.max(0), out_shardings=NamedSharding(mesh, REPLICATED))
        self._counts: collections.deque[jax.Array] = collections.deque()

    def cast(self, votes: Sequence[int]) -> list[int]:
        """Returns the highest votes of `delay` calls ago, or zeros before that. A single host gets its own at once."""
        if jax.process_count() == 1:
            return list(votes)
        local = np.tile(np.array(votes, np.int32), (len(self._by_device.addressable_devices), 1))
        self._counts.append(self._count(jax.make_array_from_process_local_data(self._by_device, local)))
        if len(self._counts) <= self._delay:
            return [0] * len(votes)
        return np.asarray(self._counts.popleft()).tolist()


class StopRequests:
    """Listens for signals and for `bsf cancel`, while its `with` block lasts."""

    def __init__(self, mesh: Mesh, leases: Mapping[PathLike, Lease]):
        self._leases = leases
        self._is_signalled = False
        self._handlers: dict[int, Any] = {}
        self._ballot = Ballot(mesh, STEPS_IN_FLIGHT)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def poll(self) -> dict[PathLike, type[Stopped] | None]:
        """Returns how each run is to end now, if at all. Every host calls it at every step, and hears the same."""
        if_not_cancelled = Stopped if self._is_signalled else None
        verdicts = [Cancelled if lease.is_cancelled else if_not_cancelled for lease in self._leases.values()]
        votes = self._ballot.cast([_VERDICTS.index(verdict) for verdict in verdicts])
        return {workdir: _VERDICTS[vote] for workdir, vote in zip(self._leases, votes, strict=True)}

    def _note(self, *_: object) -> None:
        self._is_signalled = True
        signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])  # a second Ctrl-C does not wait


class SaveTimer:
    """Says when `minutes` have passed since the last checkpoint, on any host's clock. With 0 minutes, it never does."""

    def __init__(self, mesh: Mesh, minutes: float):
        self._seconds = 60 * minutes
        self._ballot = Ballot(mesh, delay=1)
        self._lap = 0
        self.restart()

    def restart(self) -> None:
        """Counts from now. Every host calls it at each checkpoint."""
        self._lap += 1
        self._deadline = time.monotonic() + self._seconds

    def is_due(self, step: int) -> bool:
        """Returns whether to save now. Every host calls it at every step, and hears the same."""
        if not self._seconds or (jax.process_count() > 1 and step % _STEPS_BETWEEN_CLOCK_VOTES):
            return False
        # A vote names its lap, so that one cast before the last checkpoint does not cause another.
        (overdue_lap,) = self._ballot.cast([self._lap if time.monotonic() > self._deadline else 0])
        return overdue_lap == self._lap
