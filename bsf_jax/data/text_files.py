"""The files of a corpus, and the documents at given places in them."""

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


class TextFiles:
    """Every host must open them at the same point."""

    def __init__(self, patterns: Sequence[paths.PathLike], text_field: str, repository: Repository):
        self.files = sorted(find_text_files(patterns), key=str)
        self._text_field = text_field
        self._template = functools.partial(render_chat, repository)
        sizes, stamps = zip(*map(_size_and_stamp, self.files), strict=True)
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


def _size_and_stamp(file: Path | str) -> tuple[int, str]:
    if isinstance(file, str):  # a data set, on the Hub or in a folder
        folder = Path(file.removeprefix(DATASET).partition(":")[0])
        members = sorted(filter(Path.is_file, folder.rglob("*")))
        return -1, _digest([file, *map(_size_and_stamp, members)])
    if paths.is_remote(file):
        about = paths.bucket_client().info(str(file))
        return about["size"], f"{file} {about['size']} {about.get('generation')} {about.get('updated')}"
    status = file.stat()
    return status.st_size, f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
