"""Paths on a disk or in a `gs://` bucket. A bucket's are those of etils, which Orbax uses too."""

import contextlib
import fnmatch
import glob
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from bsf_jax.errors import BsfError, cause_of

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    """Returns whether a path is in a bucket."""
    return os.fspath(path).startswith("gs://")


def check_scheme(path: PathLike) -> None:
    """Refuses any URL but a bucket's. `Path` would make a local folder named "s3:"."""
    if "://" in os.fspath(path) and not is_remote(path):
        raise BsfError(f"{path} is neither a local path nor a gs:// URL.")


def to_path(path: PathLike) -> Path:
    """Returns a local path, or one in a bucket that can be reached.

    A bucket's path has the methods of `Path`, except `resolve`, `rglob` and `stat().st_*`.
    """
    if not is_remote(path):
        check_scheme(path)
        return Path(path).expanduser()
    with bucket("reach", path) as client:
        client.exists(os.fspath(path))
    return _in_bucket(path)


def absolute(path: Path) -> str:
    """Returns a name for a path that does not depend on the working folder."""
    return str(path if is_remote(path) else path.resolve())


@contextlib.contextmanager
def bucket(verb: str, path: PathLike) -> Iterator[Any]:
    """Yields gcsfs's client. Its many errors become the `OSError` that a disk would raise, so one rule fits both."""
    import fsspec

    # Other hosts write too, so no listing may be remembered. This setting also reaches the client inside etils.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    try:
        yield fsspec.filesystem("gcs")
    except FileNotFoundError as error:
        cause = "its bucket does not exist" if verb == "write" else "it does not exist"
        raise FileNotFoundError(f"Cannot {verb} {path}: {cause}.") from error
    except Exception as error:  # credentials, HTTP and the network each fail in their own way
        message = f"Cannot {verb} {path}: {' '.join(cause_of(error).split())}"
        # A 401 is no such refusal. A token has expired or could not be fetched, and the next start asks for a new one.
        if str(error).startswith("Forbidden"):
            raise PermissionError(message) from error
        if isinstance(error, ValueError):  # a request that the server calls bad, or credentials that do not parse
            raise BsfError(message) from error
        raise OSError(message) from error


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, unless they exist."""
    if not is_remote(folder):  # a bucket has no folders, only names with slashes
        folder.mkdir(parents=True, exist_ok=True)


def check_space(folder: Path, needed: int, subject: str) -> None:
    """Raises `BsfError` if a folder's disk has fewer than `needed` bytes free. The message begins with `subject`."""
    if is_remote(folder):
        return
    disk = shutil.disk_usage(folder)
    if disk.total and needed > disk.free:  # a mounted bucket may give its size as 0
        from tqdm import tqdm

        sizes = [tqdm.format_sizeof(count, "B") for count in (needed, disk.free)]
        raise BsfError(f"{subject} needs {sizes[0]} more, and the disk of {folder} has {sizes[1]} free.")


def names_in(folder: Path) -> list[str]:
    """Returns the sorted names in a folder. One that does not exist has none."""
    try:
        with bucket("list", folder) if is_remote(folder) else contextlib.nullcontext():
            return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def refuse_overwriting(folder: Path, marker: str, outputs: Sequence[str]) -> None:
    """Raises if a name in the folder matches a pattern in `outputs`, unless the file `marker` shows that it is ours."""
    names = names_in(folder)
    in_the_way = [name for pattern in outputs for name in fnmatch.filter(names, pattern)]
    if in_the_way and marker not in names:
        raise BsfError(f"{folder} already holds {min(in_the_way)}, which would be overwritten. Choose another folder.")


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Returns the files at any depth. Unlike `rglob`, it follows links, and raises on a folder that it cannot list.

    `above` holds the folders that led here, so that a link back to one of them is not followed.
    """
    if is_remote(folder):
        with bucket("list", folder) as client:
            return [_in_bucket(name) for name in client.find(str(folder)) if not name.endswith("/")]
    if folder.resolve() in above:
        return []
    above |= {folder.resolve()}
    files = []
    for path in sorted(folder.iterdir()):
        files += files_under(path, above) if path.is_dir() else [path]
    return files


def matching(pattern: Path) -> list[Path]:
    """Returns the files and folders that match a glob, sorted."""
    if not is_remote(pattern):
        return sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    with bucket("list", pattern) as client:
        return sorted(map(_in_bucket, client.glob(str(pattern))))


def move_folder(folder: Path, destination: Path) -> None:
    """Moves a folder, a file at a time. A bucket cannot rename a folder, even where it is mounted as a disk."""
    for path in files_under(folder):
        moved = destination / path.relative_to(folder)
        if is_remote(folder):
            with bucket("move", folder) as client:
                client.cp_file(str(path), str(moved))
        else:
            make_folder(moved.parent)
            path.rename(moved)
    remove_folder(folder)


def remove_folder(folder: Path) -> None:
    """Deletes a folder, and all that it holds."""
    if not is_remote(folder):
        shutil.rmtree(folder)
        return
    with bucket("delete", folder) as client:
        for name in client.find(str(folder)):
            client.rm_file(name)


def upload(source: Path, path: Path) -> None:
    """Copies a local file to a bucket. The object appears only when it is whole."""
    with bucket("write", path) as client:
        client.put_file(str(source), str(path))


def read_range(path: Path, start: int, stop: int) -> bytes:
    """Returns these bytes alone, in one request. There are fewer if the file ends first."""
    if is_remote(path):
        with bucket("read", path) as client:
            try:
                return client.cat_file(str(path), start, stop)
            except Exception as error:
                if getattr(error, "code", None) != 416:
                    raise
                return b""  # the range is past the object's end, where a disk too gives nothing
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_into(path: Path, start: int, buffers: Sequence[memoryview]) -> int:
    """Fills the buffers in turn, with the bytes from `start` on. Returns how many there were."""
    if is_remote(path):
        file: Any = io.BytesIO(read_range(path, start, start + sum(buffer.nbytes for buffer in buffers)))
        return sum(map(file.readinto, buffers))
    with path.open("rb") as file:
        file.seek(start)
        return sum(map(file.readinto, buffers))


def _in_bucket(path: PathLike) -> Path:
    """Returns the path of a bucket's object, named with or without `gs://`. Nothing is requested."""
    from etils import epath

    return cast(Path, epath.Path("gs://" + os.fspath(path).removeprefix("gs://")))
