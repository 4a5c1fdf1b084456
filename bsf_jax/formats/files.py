"""Reading, writing and versioning files so that a kill at any moment leaves nothing half written."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bsf_jax.errors import UNSUPPORTED, BsfError, Damaged, reworded
from bsf_jax.formats.paths import bucket, is_remote, make_folder, upload
from bsf_jax.formats.tensor_header import serialize

PARTIAL = ".{}.partial"  # the name of a file while it is being written
Content = Sequence[bytes | memoryview]  # a file's bytes, in pieces, so that no array is copied
Files = dict[
    str, Content | None
]  # by name, in the order in which to write them. None means that there is no such file.


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a local path to write to, which becomes `path` only once it is whole and, if `durable`, on disk."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            upload(Path(folder, path.name), path)
        return
    partial = path.with_name(PARTIAL.format(path.name))
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}."
        if error.errno in UNSUPPORTED:
            message += " Its file system must be able to rename a file. Use a disk, or give a bucket as a gs:// URL."
        raise reworded(error, message) from error
    finally:
        with contextlib.suppress(OSError):  # it must not hide the error above
            partial.unlink()


def write(path: Path, content: Iterable[bytes | memoryview], durable: bool = True) -> None:
    """Writes a file, which appears only once it is whole."""
    with replacing(path, durable) as partial, partial.open("wb") as file:
        file.writelines(content)


def add_files(folder: Path, files: Files) -> None:
    """Writes files into a folder, and overwrites none. The last file marks a finished folder.

    A file that is already there with exactly the new content is accepted. So a command that failed can be run again.
    """
    if folder.is_file():
        raise BsfError(f"{folder} would be overwritten. Choose another folder.")
    present = [name for name in reversed(files) if (folder / name).exists()]
    for name in present:
        content = files[name]
        if content is None or name == list(files)[-1] or read_bytes(folder / name) != b"".join(content):
            raise BsfError(f"{folder / name} would be overwritten. Choose another folder.")
    make_folder(folder)
    for name, content in files.items():
        if content is not None and name not in present:
            write(folder / name, content)


def as_json(value: Any) -> Content:
    """Returns the content of a JSON file."""
    return [json.dumps(value, indent=2, allow_nan=False).encode(), b"\n"]


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    """Writes a JSON file, which appears only once it is whole."""
    write(path, as_json(value), durable)


def read_json(path: Path) -> Any:
    """Reads one of our JSON files. Raises `Damaged` if it does not parse."""
    content = read_bytes(path)
    try:
        return json.loads(content)
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def read_bytes(path: Path) -> bytes:
    """Reads a file in one request, so that one that is being replaced comes whole."""
    if not is_remote(path):
        return path.read_bytes()
    with bucket("read", path) as client:
        return client.cat_file(str(path))


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads a JSON header, and refuses one that this release would misread."""
    header = read_json(path)
    found = header.get("format_version") if isinstance(header, dict) else None
    if found != version:
        raise BsfError(f"{path} has format version {found}, and this release of bsf_jax reads version {version}.")
    return header


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a safetensors file, which appears only once it is whole."""
    write(path, serialize(tensors))


def read_tensors(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Returns the named tensors of a safetensors file, or all of them if none is named."""
    if not path.exists():
        raise BsfError(f"{path} is missing.")
    try:
        tensors = safetensors.numpy.load(read_bytes(path)) if is_remote(path) else safetensors.numpy.load_file(path)
        return {name: tensors[name] for name in names or tensors}
    except safetensors.SafetensorError as error:
        raise Damaged(f"{path} is truncated or damaged: {error}") from None
    except KeyError as error:
        raise BsfError(f"{path} has no tensor {error}.") from None


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any], headline: str) -> None:
    """Raises the headline, with an indented line for each key whose value has changed, if any has."""
    changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    if changed:
        lines = [f"  {key}: was {before.get(key)!r}, now {now.get(key)!r}" for key in changed]
        raise BsfError("\n".join([headline, *lines]))
