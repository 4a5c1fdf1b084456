"""The files of a corpus, and the documents at given places in them."""

import concurrent.futures
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt64

from bsf_jax import hosts, left_out
from bsf_jax.data.chat import render_chat
from bsf_jax.data.hashes import content_of, hash_of
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.text import DATASET, Document, find_text_files, read_file
from bsf_jax.lm.repository import Repository

# A document's place is the number of its file times this, plus its number in that file.
PLACES_PER_FILE = 2**40
_REQUESTS_AT_ONCE = 16
_FIRST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".text", ".md")
_FIRST_SKIPPED = ("dataset_info.json", "dataset_dict.json", "state.json")


class TextFiles:
    """The files of a corpus, in a fixed order. Every host must open them at the same point."""

    def __init__(self, files: Sequence[Path | str], text_field: str, repository: Repository):
        self.files = sorted(files, key=str)
        self._text_field = text_field
        self._template = functools.partial(render_chat, repository)
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as requests:
            sizes, stamps = zip(*requests.map(_size_and_stamp, self.files), strict=True)
        self.sizes = np.array(sizes)  # in bytes on the disk; -1 if not known
        contents = _digest([[Path(file).name for file in self.files], sizes])
        by_host = hosts.gather(lambda: [contents, _digest(stamps)])
        if any(theirs != contents for theirs, _ in by_host):
            raise BsfError("The first host and another differ in their text: its files have other names or sizes.")
        # It changes when a file is touched. Hosts with a copy each have different stamps, and any of them may change.
        self.stamp = _digest([text_field, sorted({stamp for _, stamp in by_host})])

    def read(self, file: int, counts: left_out.Counts) -> Iterator[tuple[int, Document]]:
        """Yields the documents of a file, each with its place."""
        documents = read_file(self.files[file], self._text_field, self._template, counts)
        return enumerate(documents, start=file * PLACES_PER_FILE)

    def read_again(self, places: Int[np.ndarray, " n"], hashes: UInt64[np.ndarray, " n"]) -> Iterator[Document]:
        """Yields the documents at some rising places, which had these hashes when they were first read."""
        wanted = zip(map(int, places), map(int, hashes), strict=True)
        for file, in_file in itertools.groupby(wanted, lambda item: item[0] // PLACES_PER_FILE):
            documents = self.read(file, left_out.Counts())  # the first reading reported what it left out
            for place, expected in in_file:
                document = next((each for at, each in documents if at == place), None)
                if document is None or hash_of(content_of(document)) != expected:
                    raise BsfError(f"{self.files[file]} changed while it was being read. Run the command again.")
                yield document


def files_of_first_release(patterns: Sequence[paths.PathLike]) -> list[Path | str]:
    """Returns the files that the first release read. Of a folder, it took every split, and any README or licence."""
    files: set[Path | str] = set()
    for pattern in patterns:
        if str(pattern).startswith(DATASET) or not (folder := paths.to_path(pattern)).is_dir():
            files.update(find_text_files([pattern]))
            continue
        for path in paths.files_under(folder):
            is_hidden = any(part.startswith(".") for part in path.parts[len(folder.parts) :])
            is_text = path.name.lower().removesuffix(".gz").endswith(_FIRST_SUFFIXES)
            if is_text and not is_hidden and path.name not in _FIRST_SKIPPED:
                files.add(path)
    if not files:
        raise BsfError("The first release read none of these files.")
    return list(files)


def _size_and_stamp(file: Path | str) -> tuple[int, str]:
    if isinstance(file, str):  # a data set, on the Hub or in a folder
        folder = Path(file.removeprefix(DATASET).partition(":")[0])
        members = sorted(filter(Path.is_file, folder.rglob("*")))
        return -1, _digest([file, *map(_size_and_stamp, members)])
    if paths.is_remote(file):
        with paths.bucket_errors("read", file):
            about = paths.bucket_client().info(str(file))
        return about["size"], f"{file} {about['size']} {about.get('generation')} {about.get('updated')}"
    status = file.stat()
    return status.st_size, f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
