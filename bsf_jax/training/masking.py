"""Counts the training tokens that the mask leaves out, over all of a run's starts."""

from pathlib import Path

from bsf_jax.formats import files
from bsf_jax.jobs.workdir import MASKED_COUNTS

_STEPS_REMEMBERED = 1000  # more than the checkpoints that any run keeps


class MaskedCount:
    """Counts masked and seen tokens up to a step. The counts are saved with each checkpoint.

    A checkpoint of the first release has none, so a run that resumes from one counts from there.
    """

    def __init__(self, workdir: Path, step: int):
        self._path = workdir / MASKED_COUNTS
        self._saved = files.read_json(self._path) if step and self._path.exists() else {}
        self._masked, self._seen = self._saved.get(str(step), (0, 0))

    @property
    def share(self) -> float:
        """The share of the tokens that were masked."""
        return self._masked / max(1, self._seen)

    def add(self, kept: int, tokens: int) -> None:
        """Counts a batch of `tokens`, of which `kept` passed the mask."""
        self._masked += tokens - kept
        self._seen += tokens

    def save(self, step: int) -> None:
        """Writes the counts so far, as those of this step."""
        self._saved[str(step)] = self._masked, self._seen
        files.write_json(self._path, dict(list(self._saved.items())[-_STEPS_REMEMBERED:]))
