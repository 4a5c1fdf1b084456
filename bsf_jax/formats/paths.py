"""Paths on a disk or in a `gs://` bucket. A bucket's are those of etils, which Orbax uses too."""

import os
import shutil
from pathlib import Path
from typing import Any, cast

import fsspec
from tqdm import tqdm

from bsf_jax.errors import BsfError, cause_of

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def to_path(path: PathLike) -> Path:
    """Of `Path`'s methods, a bucket's path lacks `resolve`, `rglob` and `stat().st_*`."""
    if not is_remote(path):
        if "://" in os.fspath(path):  # Path would make a local folder named "s3:"
            raise BsfError(f"{path} is neither a local path nor a gs:// URL.")
        return Path(path).expanduser()
    # Other hosts write too, so no listing may be remembered.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    try:
        bucket_client().exists(os.fspath(path))
    except Exception as error:  # credentials, HTTP and the network each fail in their own way
        raise BsfError(f"Cannot reach {path}: {cause_of(error)}") from error
    return in_bucket(path)


def absolute(path: Path) -> str:
    return str(path if is_remote(path) else path.resolve())


def bucket_client() -> Any:
    return fsspec.filesystem("gcs")


def make_folder(folder: Path) -> None:
    if not is_remote(folder):  # a bucket has no folders, only names with slashes
        folder.mkdir(parents=True, exist_ok=True)


def check_space(folder: Path, needed: int, subject: str) -> None:
    if not is_remote(folder) and needed > (free := shutil.disk_usage(folder).free):
        sizes = [tqdm.format_sizeof(count, "B") for count in (needed, free)]
        raise BsfError(f"{subject} needs {sizes[0]} more, and the disk of {folder} has {sizes[1]} free.")


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def upload(source: Path, path: Path) -> None:
    """The object appears only when it is whole."""
    try:
        bucket_client().put_file(str(source), str(path))
    except FileNotFoundError as error:
        raise OSError(f"Cannot write {path}: its bucket does not exist.") from error
    except Exception as error:
        raise OSError(f"Cannot write {path}: {cause_of(error)}") from error


def read_range(path: Path, start: int, stop: int) -> bytes:
    """One request, for these bytes alone."""
    if is_remote(path):
        return bucket_client().cat_file(str(path), start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def in_bucket(path: PathLike) -> Path:
    from etils import epath

    return cast(Path, epath.Path("gs://" + os.fspath(path).removeprefix("gs://")))
