"""The one way in which a command says what it left out, and why.

Each omission is logged as a warning when it is known. `bsf` also lists them under `left_out` in a result's JSON.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Self

_log = logging.getLogger(__name__)
_collectors: list[list["Omission"]] = []


@dataclasses.dataclass(frozen=True)
class Omission:
    """Some things that a command left out, for one cause."""

    count: int
    unit: str  # in the singular, such as "document"; an "s" makes its plural
    cause: str  # a short phrase that reads well for any count, such as "no text"
    first: str = ""  # where the first one is, such as a file and its line

    def __str__(self) -> str:
        things = self.unit if self.count == 1 else f"{self.unit}s"
        sentence = f"Left out {self.count:,} {things}: {self.cause}."
        if not self.first:
            return sentence
        return f"{sentence} {'It' if self.count == 1 else 'The first'} is {self.first}."


def report(count: int, unit: str, cause: str, first: str = "") -> None:
    """Says that `count` things were left out. It says nothing for a count of 0.

    A command may read its input twice, so it says an identical omission only once.
    """
    omission = Omission(int(count), unit, cause, first)
    if not count or any(omission in collected for collected in _collectors):
        return
    _log.warning(omission)
    for collected in _collectors:
        collected.append(omission)


class Counts:
    """Counts omissions that are met one at a time, and reports each cause once, when its `with` block ends."""

    def __init__(self) -> None:
        self._omissions: dict[tuple[str, str], Omission] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for omission in self.omissions():
            report(*dataclasses.astuple(omission))

    def omissions(self) -> list[Omission]:
        """Returns what has been counted so far."""
        return list(self._omissions.values())

    def add(self, unit: str, cause: str, where: str = "", count: int = 1) -> None:
        """Counts `count` more of a unit, left out for a cause. Only the first place is remembered."""
        if count:
            before = self._omissions.get((unit, cause), Omission(0, unit, cause, where))
            self._omissions[unit, cause] = dataclasses.replace(before, count=before.count + count)


@contextlib.contextmanager
def collecting() -> Iterator[list[Omission]]:
    """Yields a list that gets every omission reported inside the block, from any thread."""
    collected: list[Omission] = []
    _collectors.append(collected)
    try:
        yield collected
    finally:
        _collectors[:] = [other for other in _collectors if other is not collected]
