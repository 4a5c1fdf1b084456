"""Finding, writing and versioning files so that a kill at any moment leaves nothing half written."""

import contextlib
import glob
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors
import safetensors.numpy

from bsf_jax.errors import BsfError

PathLike = str | os.PathLike[str]
_LOCK = ".lock"
_PARTIAL = ".partial"


def local_path(path: PathLike) -> Path:
    if "://" in str(path):  # Path would turn gs://bucket into a local folder named "gs:"
        raise BsfError(f"{path} is a URL. Only local and mounted paths are supported.")
    return Path(path).expanduser()


def find_files(patterns: Sequence[PathLike], wanted: Callable[[Path], bool], kind: str) -> list[Path]:
    """Expands files, globs and folders. Of a folder, takes the `wanted` files at any depth that are not hidden."""
    files: dict[Path, Path] = {}
    for pattern in map(local_path, patterns):
        matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
        if not matches:
            raise BsfError(f"{pattern} does not exist.")
        for match in matches:
            found = [path for path in _visible_files(match) if wanted(path)] if match.is_dir() else [match]
            if not found:
                raise BsfError(f"{match} holds no {kind}.")
            files.update({path.resolve(): path for path in found})
    return list(files.values())


def _visible_files(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts))


@contextlib.contextmanager
def claim(folder: Path, marker: str, outputs: Sequence[str]) -> Iterator[None]:
    """Locks a folder for one writer. Unless the file `marker` shows it to be ours, it may hold none of `outputs`."""
    if folder.is_file():
        raise BsfError(f"{folder} is a file, not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    strangers = [path.name for pattern in outputs for path in folder.glob(pattern)]
    if strangers and not (folder / marker).exists():
        raise BsfError(f"{folder} already holds {min(strangers)}, which would be overwritten. Choose another folder.")
    try:
        lock = filelock.FileLock(folder / _LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise BsfError(f"Another job is writing to {folder}.") from None
    with lock:
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise BsfError(f"{path} is damaged: {error}") from None


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads a JSON header, and refuses one that this release would misread."""
    header = read_json(path)
    found = header.get("format_version") if isinstance(header, dict) else None
    if found != version:
        raise BsfError(f"{path} has format version {found}, and this release of bsf_jax reads version {version}.")
    return header


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as partial:
        # safetensors writes an array's memory as it lies, whatever its strides.
        partial.write_bytes(safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in tensors.items()}))


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise BsfError(f"{path} is missing.")
    try:
        with safetensors.safe_open(path, framework="numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise BsfError(f"{path} is truncated or damaged: {error}") from None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """An indented line for each key whose value has changed."""
    changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    return [f"  {key}: was {before.get(key)!r}, now {now.get(key)!r}" for key in changed]
