"""Cuts a large file or a data set into stretches, each of which can be read without those before it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bsf_jax.readers import hub_datasets, opening

_LONGEST_LINE_AT_A_CUT = 2**22  # in bytes
_NEVER_CUT = (".json", ".csv", ".tsv", ".arrow", ".feather")


class Stretch(NamedTuple):
    """A file or a data set, or a part of one."""

    file: Path | str  # a string names a data set
    part: range | None = None  # of a data set's shards, a Parquet file's row groups, or another file's bytes
    share: float = 1.0  # of the file, or of a corpus of files

    @property
    def suffix(self) -> str:
        """The suffix that gives the file's format. A data set has none."""
        return "" if isinstance(self.file, str) else opening.suffix_of(self.file)

    @property
    def name(self) -> str:
        """The file's name, and where the stretch starts. Its lines and records are counted from there."""
        return (self.file if isinstance(self.file, str) else self.file.name) + self._start

    def __str__(self) -> str:
        return f"{self.file}{self._start}"

    @property
    def _start(self) -> str:
        if self.part is None or not self.part.start:
            return ""
        unit = {"": "shard", ".parquet": "row group"}.get(self.suffix, "byte")
        return f" from {unit} {self.part.start}"


def stretches_of(file: Path | str, size: int, count: int) -> list[Stretch]:
    """Cuts a file of `size` bytes, or a data set, into up to `count` stretches of about equal size.

    A compressed file stays whole. So do tables and JSON lists, in which a line may start inside a record.
    """
    whole = Stretch(file)
    if count < 2:
        return [whole]
    if isinstance(file, str):
        return _of_parts(file, [1] * hub_datasets.count_shards(file), count)
    if opening.compression_of(file) or whole.suffix in _NEVER_CUT:
        return [whole]
    if whole.suffix == ".parquet":
        from bsf_jax.readers import columnar

        return _of_parts(file, columnar.row_group_sizes(file), count)
    return _of_lines(file, size, count)


def _of_parts(file: Path | str, sizes: Sequence[int], count: int) -> list[Stretch]:
    if len(sizes) < 2:
        return [Stretch(file)]
    edges = np.unique(np.linspace(0, len(sizes), count + 1).astype(int)).tolist()
    return [
        Stretch(file, range(start, stop), sum(sizes[start:stop]) / sum(sizes))
        for start, stop in itertools.pairwise(edges)
    ]


def _of_lines(path: Path, size: int, count: int) -> list[Stretch]:
    edges = {0, size}
    with path.open("rb") as file:
        for number in range(1, count):
            file.seek(size * number // count)
            if file.readline(_LONGEST_LINE_AT_A_CUT).endswith(b"\n"):
                edges.add(file.tell())
    return [
        Stretch(path, range(start, stop), (stop - start) / size) for start, stop in itertools.pairwise(sorted(edges))
    ]
