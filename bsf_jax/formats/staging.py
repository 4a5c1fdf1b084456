"""Adds several files to a folder together, so that a command that fails halfway can be run again."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths

STAGE = ".bsf-partial"


@contextlib.contextmanager
def staged(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields an empty local folder to write in. If the block succeeds, its files are moved to `folder`.

    No file is overwritten. One that an earlier attempt left is accepted if it has exactly the new content.

    Args:
        folder: Where the files go.
        names: Every file that may be written, in the order in which to move them. The last marks a finished folder.
    """
    for path in (folder, folder / names[-1]):
        if path.is_file():
            raise _overwriting(path)
    with tempfile.TemporaryDirectory() if paths.is_remote(folder) else _stage_in(folder) as name:
        stage = Path(name)
        yield stage
        present = [name for name in names if (folder / name).exists()]
        for name in present:
            if not (stage / name).exists() or files.read_bytes(stage / name) != files.read_bytes(folder / name):
                raise _overwriting(folder / name)
        move = paths.upload if paths.is_remote(folder) else Path.replace
        for name in names:
            if name not in present and (stage / name).exists():
                move(stage / name, folder / name)


@contextlib.contextmanager
def _stage_in(folder: Path) -> Iterator[str]:
    """Yields a hidden folder on the same disk, from which a file moves without needing more space."""
    is_new = not folder.exists()
    stage = folder / STAGE
    shutil.rmtree(stage, ignore_errors=True)  # a killed process leaves one
    stage.mkdir(parents=True)
    try:
        yield str(stage)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new and not paths.names_in(folder):
            folder.rmdir()


def _overwriting(path: Path) -> BsfError:
    return BsfError(f"{path} would be overwritten. Choose another folder.")
