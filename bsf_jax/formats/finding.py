"""Finds the files that users name: one by one, by a glob, or by their folder."""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, bucket_client, in_bucket, is_remote, to_path


def find_files(patterns: Sequence[PathLike], wanted: Callable[[Path], bool], kind: str) -> list[Path]:
    """Expands files, globs and folders. Of a folder, takes the `wanted` files at any depth that are not hidden."""
    files: dict[Path, Path] = {}
    for pattern in map(to_path, patterns):
        matches = [pattern] if pattern.exists() else _glob(pattern)
        if not matches:
            raise BsfError(f"{pattern} does not exist.")
        for match in matches:
            found = [path for path in _visible_files(match) if wanted(path)] if match.is_dir() else [match]
            if not found:
                raise BsfError(f"{match} holds no {kind}.")
            files.update({path if is_remote(path) else path.resolve(): path for path in found})
    return list(files.values())


def _glob(pattern: Path) -> list[Path]:
    if is_remote(pattern):
        return sorted(map(in_bucket, bucket_client().glob(str(pattern))))
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


def _visible_files(folder: Path) -> list[Path]:
    if is_remote(folder):
        files = list(map(in_bucket, bucket_client().find(str(folder))))
    else:
        files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(path for path in files if not any(part.startswith(".") for part in path.parts[len(folder.parts) :]))
