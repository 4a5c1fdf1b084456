"""Keeps apart the runs that train together, so that one can end while the others go on."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from bsf_jax.errors import BsfError, Stopped
from bsf_jax.formats.paths import PathLike
from bsf_jax.training.export import Result

Outcome = Result | BsfError | Stopped
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Cohort:
    """Holds each run's open resources, and its outcome once it has ended. A run is known by its workdir."""

    def __init__(self, workdirs: Iterable[PathLike]):
        self.shared_resources = contextlib.ExitStack()
        self.resources = {workdir: self.shared_resources.enter_context(contextlib.ExitStack()) for workdir in workdirs}
        self._outcomes: dict[PathLike, Outcome] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.shared_resources.__exit__(*error)

    @property
    def outcomes(self) -> list[Outcome]:
        """How each run ended, in the order of the workdirs."""
        return [self._outcomes[workdir] for workdir in self.resources]

    def remaining(self, by_workdir: Mapping[PathLike, _In]) -> list[tuple[PathLike, _In]]:
        """Returns the items of the runs that have not ended."""
        return [(workdir, value) for workdir, value in by_workdir.items() if workdir not in self._outcomes]

    @contextlib.contextmanager
    def isolating(self, workdir: PathLike) -> Iterator[None]:
        """Ends only this run, on bad input or a request to stop. Every host meets those. Other errors end the job."""
        try:
            yield
        except (BsfError, Stopped) as error:
            self._outcomes[workdir] = error
            self.resources[workdir].__exit__(type(error), error, error.__traceback__)

    def map(self, action: Callable[[_In], _Out | Result], by_workdir: Mapping[PathLike, _In]) -> dict[PathLike, _Out]:
        """Calls `action` for each run that has not ended. A run ends if that fails for it, or returns a `Result`."""
        going_on = {}
        for workdir, value in self.remaining(by_workdir):
            with self.isolating(workdir):
                returned = action(value)
                if isinstance(returned, Result):
                    self._outcomes[workdir] = returned
                    self.resources[workdir].close()
                else:
                    going_on[workdir] = returned
        return going_on
