"""Keeps a job from overwriting a user's files."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import paths


def refuse_overwriting(folder: Path, marker: str, outputs: Sequence[str]) -> None:
    """Raises if a name in the folder matches a pattern in `outputs`, unless the file `marker` shows that it is ours."""
    names = paths.names_in(folder)
    in_the_way = [name for pattern in outputs for name in fnmatch.filter(names, pattern)]
    if in_the_way and marker not in names:
        raise BsfError(f"{folder} already holds {min(in_the_way)}, which would be overwritten. Choose another folder.")
