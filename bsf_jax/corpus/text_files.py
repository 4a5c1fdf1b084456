"""The files of a corpus, and the documents at given addresses in them."""

import concurrent.futures
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt64

from bsf_jax import left_out
from bsf_jax.corpus.hashes import content_of, hash_of
from bsf_jax.corpus.splitting import split
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.documents import Document
from bsf_jax.readers.hub_datasets import DATASET
from bsf_jax.readers.stretches import Stretch, stretches_of
from bsf_jax.readers.text import read_file

# A document's address is the number of its stretch times this, plus its number in that stretch.
_ADDRESSES_PER_STRETCH = 2**40
_REQUESTS_AT_ONCE = 16
_STAMPED_BYTES = 2**14  # at each end of a file
# A corpus above this size may be read only in part, so it is cut into about so many stretches.
_LARGE_BYTES = 2**27
_STRETCHES = 256
_DATASET_STRETCHES = 32  # each takes seconds to open over the network
# A stretch that is still a large share of the corpus is read far, since its start may be unlike the rest.
_LARGE_SHARE = 1 / 16
_FAR_BYTES = 2**32


class TextFiles:
    """The files of a corpus, in a fixed order. Every host must open them at the same point."""

    def __init__(self, files: Sequence[Path | str], text_field: str, tokenizer: Tokenizer):
        self.files = sorted(files, key=str)
        self.tokenizer = tokenizer
        self._text_field = text_field
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as requests:
            sizes, stamps = zip(*requests.map(_size_and_stamp, self.files), strict=True)
        self._sizes = np.array(sizes)  # in bytes on the disk; -1 if not known
        contents = _digest([[Path(file).name for file in self.files], sizes])
        by_host = hosts.gather(lambda: [contents, _digest(stamps)])
        if any(theirs != contents for theirs, _ in by_host):
            raise BsfError("The first host and another differ in their text: its files have other names or sizes.")
        # Hosts with a copy each have different stamps, and any of them may change.
        self.stamp = _digest([text_field, sorted({stamp for _, stamp in by_host})])

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """The parts of the corpus that are each read from their start, in order. Their shares are of the corpus."""
        sizes = np.where(self._sizes < 0, self._sizes.clip(0).mean(), self._sizes) + 1
        shares = sizes / sizes.sum()
        counts = np.rint(shares * _STRETCHES) * (self._sizes.sum() > _LARGE_BYTES)
        counts[self._sizes < 0] = _DATASET_STRETCHES
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as requests:
            by_file = requests.map(self._cut, self.files, self._sizes.tolist(), counts.astype(int).tolist())
        return [
            stretch._replace(share=share * stretch.share)
            for share, stretches in zip(shares.tolist(), by_file, strict=True)
            for stretch in stretches
        ]

    def reach(self, stretch: Stretch) -> float:
        """Returns how many bytes of a stretch's text are worth reading, however few of them a sample needs."""
        return _FAR_BYTES * stretch.share if stretch.share > _LARGE_SHARE else 0

    def read(self, stretch: int, counts: left_out.Counts) -> Iterator[tuple[int, Document]]:
        """Yields the documents of a stretch, each with its address."""
        return enumerate(self._documents(self.stretches[stretch], counts), start=stretch * _ADDRESSES_PER_STRETCH)

    def read_again(self, addresses: Int[np.ndarray, " n"], hashes: UInt64[np.ndarray, " n"]) -> Iterator[Document]:
        """Yields the documents at some rising addresses, which had these hashes when they were first read."""
        wanted = zip(map(int, addresses), map(int, hashes), strict=True)
        for stretch, in_stretch in itertools.groupby(wanted, lambda item: item[0] // _ADDRESSES_PER_STRETCH):
            documents = self.read(stretch, left_out.Counts())  # the first reading reported what it left out
            for address, expected in in_stretch:
                document = next((each for at, each in documents if at == address), None)
                if document is None or hash_of(content_of(document)) != expected:
                    raise BsfError(f"{self.stretches[stretch].file} changed while it was being read. Run this again.")
                yield document

    def _documents(self, stretch: Stretch, counts: left_out.Counts) -> Iterator[Document]:
        special = self.tokenizer.special
        for record in read_file(stretch, self._text_field, self.tokenizer.render_chat, counts, [*special.separators]):
            yield from split(record, special, counts)

    def _cut(self, file: Path | str, size: int, count: int) -> list[Stretch]:
        return stretches_of(file, size, count)


def _size_and_stamp(file: Path | str) -> tuple[int, str]:
    """A stamp changes with a file's contents, and with its name, which gives its format. It survives a move."""
    if isinstance(file, str):  # a data set, on the Hub or in a folder
        folder = Path(file.removeprefix(DATASET).partition(":")[0])
        members = sorted(filter(Path.is_file, folder.rglob("*")))
        return -1, _digest([file, *([str(member), _size_and_stamp(member)] for member in members)])
    if paths.is_remote(file):
        with paths.bucket("read", file) as client:
            about = client.info(str(file))
        return about["size"], f"{file} {about['size']} {about.get('generation')}"
    status = file.stat()
    # Some archives and images give every file the same time, so a little of the contents counts too.
    ends = (paths.read_range(file, at, at + _STAMPED_BYTES) for at in (0, max(0, status.st_size - _STAMPED_BYTES)))
    return status.st_size, f"{file.name} {status.st_size} {status.st_mtime_ns} {hash_of(b''.join(ends))}"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
