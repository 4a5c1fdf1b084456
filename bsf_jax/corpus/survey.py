"""Lists a corpus's documents without tokenizing them, in the order in which a sample takes them."""

import array
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, UInt64
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.corpus.cache import Cache, as_array, from_array
from bsf_jax.corpus.hashes import content_of, hash_of, scramble
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.devices import hosts
from bsf_jax.formats.documents import Document
from bsf_jax.formats.tensor_header import map_tensors, serialize
from bsf_jax.readers.text import REFUSED, check_few_refused

_GROUPS = 64  # of stretches. Each is read by one host, and saved alone.
# The start of one document in so many is tokenized, to learn how many tokens a byte makes.
_TRIAL_EVERY = 256
_TRIAL_CHARACTERS = 1024
_TOO_LARGE = "the corpus is far larger than the sample, which is drawn from a part of it"


class Survey(NamedTuple):
    """The documents that were found in a corpus. An address says where one lies: see `text_files`."""

    addresses: Int[np.ndarray, " documents"]
    hashes: UInt64[np.ndarray, " documents"]
    tokens: Float[np.ndarray, " documents"]  # estimated
    is_whole: bool  # whether every document was found
    omissions: list[left_out.Omission]

    def select(self, documents: Int[np.ndarray, " n"]) -> Self:
        """Returns the survey of some of its documents, in the order given."""
        return self._replace(
            addresses=self.addresses[documents], hashes=self.hashes[documents], tokens=self.tokens[documents]
        )


class Listing:
    """The documents that have been read so far."""

    def __init__(self, tokenizer: Tokenizer, progress: tqdm):
        self.counts = left_out.Counts()
        self.bytes = 0
        self.is_whole = True
        self._tokenizer = tokenizer
        self._progress = progress
        self._addresses = array.array("q")
        self._hashes = array.array("Q")
        self._sizes = array.array("f")
        self._trial_bytes = 0
        self._trial_tokens = 0

    def add(self, address: int, document: Document) -> None:
        content = content_of(document)
        if len(self._addresses) % _TRIAL_EVERY == 0:
            start = document.text[:_TRIAL_CHARACTERS]
            self._trial_bytes += len(start.encode())
            self._trial_tokens += self._tokenizer.count_tokens(start)
        self._addresses.append(address)
        self._hashes.append(hash_of(content))
        self._sizes.append(len(content))
        self.bytes += len(content)
        self._progress.update(len(content))

    def __len__(self) -> int:
        return len(self._addresses)

    def thin(self, first: int, share: float) -> None:
        """Keeps only an evenly spaced share of the documents, from the one with the number `first` on."""
        count = len(self) - first
        kept = first + np.unique(np.linspace(0, count - 1, math.ceil(share * count)).astype(int))
        self.bytes -= int(sum(self._sizes[first:]) - sum(self._sizes[i] for i in kept))
        for column in (self._addresses, self._hashes, self._sizes):
            column[first:] = array.array(column.typecode, [column[i] for i in kept])
        self.counts.add("document", _TOO_LARGE, count=count - len(kept))
        self.is_whole = False

    def arrays(self) -> dict[str, np.ndarray]:
        tokens_per_byte = (self._trial_tokens + 1) / (self._trial_bytes + 4)
        about = {"is_whole": self.is_whole, "omissions": list(map(dataclasses.astuple, self.counts.omissions()))}
        return {
            "addresses": np.array(self._addresses, np.int64),
            "hashes": np.array(self._hashes, np.uint64),
            "tokens": np.array(self._sizes, np.float32) * tokens_per_byte,
            "about": as_array(about),
        }


def survey_at_random(text: TextFiles, cache: Cache, budget: int) -> Survey:
    """Reads about `budget` bytes of text, or all if there is less, and shuffles the documents.

    Each stretch gets a share of the budget that follows its size. What it leaves, or overspends, passes to the next of
    its group. The order depends only on the documents' contents.
    """

    def read_group(group: int, listing: Listing) -> None:
        share = 0.0
        for number in range(group, len(text.stretches), _GROUPS):
            share += text.stretches[number].share
            _read_stretch(text, number, share * budget, listing)

    survey = cached_survey(text, cache, budget, min(_GROUPS, len(text.stretches)), read_group)
    # Copies of a document are scattered like any other documents.
    by_hash = np.argsort(survey.hashes, kind="stable")
    rising = survey.hashes[by_hash]
    copy_numbers = (np.arange(len(rising)) - np.searchsorted(rising, rising)).astype(np.uint64)
    return survey.select(by_hash[np.argsort(scramble(rising + copy_numbers), kind="stable")])


def cached_survey(
    text: TextFiles, cache: Cache, budget: int, groups: int, read_group: Callable[[int, Listing], None]
) -> Survey:
    """Joins the listings of some groups. The hosts share the reading of those that the cache lacks."""
    prefix = f"survey-{budget}-"

    def saved() -> dict[int, Path]:
        return {int(path.stem.removeprefix(prefix)): path for path in cache.fetch(prefix)}

    def read(unread: list[int]) -> None:
        cache.check_space(0)  # a cache that cannot be written is refused before the long work
        with tqdm(desc="Reading the text", unit="B", unit_scale=True, delay=2, leave=False) as progress:
            for group in hosts.my_share(unread):
                listing = Listing(text.tokenizer, progress)
                read_group(group, listing)
                cache.write(f"{prefix}{group}", serialize(listing.arrays()))

    if unread := sorted(set(range(groups)) - saved().keys()):
        hosts.gather(lambda: read(unread))
    return _joined([map_tensors(path) for _, path in sorted(saved().items())])


def _read_stretch(text: TextFiles, number: int, most_bytes: float, listing: Listing) -> None:
    """Lists a stretch's documents, until the listing holds `most_bytes`. If it reads further, it keeps only some."""
    stretch = text.stretches[number]
    unit = "file" if stretch.part is None else "stretch"
    first = len(listing)
    bytes_before = listing.bytes
    room = most_bytes - bytes_before
    if room <= 0:
        listing.is_whole = False
        listing.counts.add("file" if unit == "file" else "stretch ending", _TOO_LARGE, str(stretch))
        return
    reach = text.reach(stretch)
    for address, document in text.read(number, listing.counts):
        if listing.bytes - bytes_before >= max(room, reach):
            listing.is_whole = False
            listing.counts.add(f"{unit} ending", _TOO_LARGE, f"from {document.origin} on")
            break
        listing.add(address, document)
    if room < min(reach, listing.bytes - bytes_before):
        listing.thin(first, room / (listing.bytes - bytes_before))


def _joined(parts: list[dict[str, np.ndarray]]) -> Survey:
    """Joins saved listings. Refuses a corpus of mostly refused chats."""
    abouts = [from_array(part["about"]) for part in parts]
    counts = left_out.Counts()
    for about in abouts:
        for count, unit, cause, first in about["omissions"]:
            counts.add(unit, cause, first, count)
    addresses, hashes, tokens = (
        np.concatenate([part[key] for part in parts]) for key in ("addresses", "hashes", "tokens")
    )
    for omission in counts.omissions():
        if omission.cause == REFUSED:
            check_few_refused(omission.count, omission.count + len(addresses), omission.first)
    return Survey(addresses, hashes, tokens, all(about["is_whole"] for about in abouts), counts.omissions())
