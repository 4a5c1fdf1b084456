"""Lists a corpus's documents without tokenizing them, in the order in which a sample takes them."""

import array
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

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
from bsf_jax.readers.text import REFUSED, check_few_refused

_GROUPS = 64  # of stretches. Each is read by one host, and saved alone.
_NO_LIMIT = 2**62
# The start of one document in so many is tokenized, to learn how many tokens a byte makes.
_TRIAL_EVERY = 256
_TRIAL_CHARACTERS = 1024
_TOO_LARGE = "the corpus is far larger than the sample, which is drawn from a part of it"


class Survey(NamedTuple):
    """The documents that were found in a corpus. A place is as in `text_files`."""

    places: Int[np.ndarray, " documents"]
    hashes: UInt64[np.ndarray, " documents"]
    tokens: Float[np.ndarray, " documents"]  # estimated
    is_whole: bool  # whether every document was found
    omissions: list[left_out.Omission]


def survey_at_random(text: TextFiles, cache: Cache, budget: int) -> Survey:
    """Reads about `budget` bytes of text, or all if there is less, and shuffles the documents.

    Each stretch gets a share of the budget that follows its size. The order depends only on the documents' contents.
    """
    stretches = len(text.stretches)
    groups = range(min(_GROUPS, stretches))

    def saved() -> dict[int, str]:
        """A group's file is named for the budgets that give it."""
        ranges = {name: list(map(int, name.split("-")[1:])) for name in cache.names("survey-")}
        return {group: name for name, (group, least, most) in ranges.items() if least <= budget <= most}

    def read(unread: list[int]) -> None:
        cache.check_space(0)  # a cache that cannot be written is refused before the long work
        with progress_bar() as progress:
            for group in hosts.my_share(unread):
                listing = Listing(text.tokenizer, progress)
                least = _read_group(text, range(group, stretches, _GROUPS), budget, listing)
                budgets = f"{least}-{_NO_LIMIT}" if listing.is_whole else f"{budget}-{budget}"
                cache.write(f"survey-{group}-{budgets}", listing.arrays())

    if unread := sorted(set(groups) - saved().keys()):
        hosts.gather(lambda: read(unread))
    survey = load_survey(cache, [name for _, name in sorted(saved().items())])
    order = _shuffled(survey.hashes)
    return survey._replace(places=survey.places[order], hashes=survey.hashes[order], tokens=survey.tokens[order])


class _Counts(left_out.Counts):
    """Keeps its omissions, so that each command that uses the survey can report them."""

    def omissions(self) -> list[left_out.Omission]:
        return list(self._omissions.values())


class Listing:
    """The documents that have been read so far."""

    def __init__(self, tokenizer: Tokenizer, progress: tqdm):
        self.counts = _Counts()
        self.bytes = 0
        self.is_whole = True
        self._tokenizer = tokenizer
        self._progress = progress
        self._places = array.array("q")
        self._hashes = array.array("Q")
        self._sizes = array.array("f")
        self._trial_bytes = 0
        self._trial_tokens = 0

    def add(self, place: int, document: Document) -> None:
        content = content_of(document)
        if len(self._places) % _TRIAL_EVERY == 0:
            self._try(document)
        self._places.append(place)
        self._hashes.append(hash_of(content))
        self._sizes.append(len(content))
        self.bytes += len(content)
        self._progress.update(len(content))

    def __len__(self) -> int:
        return len(self._places)

    def thin(self, first: int, share: float) -> None:
        """Keeps only an evenly spaced share of the documents, from the one with the number `first` on."""
        count = len(self) - first
        kept = first + np.unique(np.linspace(0, count - 1, math.ceil(share * count)).astype(int))
        self.bytes -= int(sum(self._sizes[first:]) - sum(self._sizes[i] for i in kept))
        for column in (self._places, self._hashes, self._sizes):
            column[first:] = array.array(column.typecode, [column[i] for i in kept])
        self.counts.add("document", _TOO_LARGE, count=count - len(kept))
        self.is_whole = False

    def arrays(self) -> dict[str, np.ndarray]:
        tokens_per_byte = (self._trial_tokens + 1) / (self._trial_bytes + 4)
        about = {"is_whole": self.is_whole, "omissions": list(map(dataclasses.astuple, self.counts.omissions()))}
        return {
            "places": np.array(self._places, np.int64),
            "hashes": np.array(self._hashes, np.uint64),
            "tokens": np.array(self._sizes, np.float32) * tokens_per_byte,
            "about": as_array(about),
        }

    def _try(self, document: Document) -> None:
        start = document.text[:_TRIAL_CHARACTERS]
        self._trial_bytes += len(start.encode())
        self._trial_tokens += len(self._tokenizer.encode([start])[0].token_ids)


def _read_group(text: TextFiles, stretches: Sequence[int], budget: int, listing: Listing) -> int:
    """Reads each stretch until its share of the budget is spent. What it leaves, or overspends, passes to the next.

    Returns the smallest budget that would have sufficed. It matters only if all of the stretches were read whole.
    """
    least = 0
    for stretch, share in zip(stretches, text.shares[stretches].cumsum().tolist(), strict=True):
        _read_stretch(text, stretch, share * budget, listing)
        least = max(least, int(listing.bytes / share) + 1)
    return min(least, budget)


def _read_stretch(text: TextFiles, stretch: int, most_bytes: float, listing: Listing) -> None:
    """Lists a stretch's documents, until the listing holds `most_bytes`. If it reads further, it keeps only some."""
    unit = "file" if text.stretches[stretch].part is None else "stretch"
    first = len(listing)
    bytes_before = listing.bytes
    room = most_bytes - bytes_before
    if room <= 0:
        listing.is_whole = False
        listing.counts.add("file" if unit == "file" else "stretch ending", _TOO_LARGE, str(text.stretches[stretch]))
        return
    reach = text.reach(stretch)
    for place, document in text.read(stretch, listing.counts):
        if listing.bytes - bytes_before >= max(room, reach):
            listing.is_whole = False
            listing.counts.add(f"{unit} ending", _TOO_LARGE, f"from {document.origin} on")
            break
        listing.add(place, document)
    if room < min(reach, listing.bytes - bytes_before):
        listing.thin(first, room / (listing.bytes - bytes_before))


def load_survey(cache: Cache, names: list[str]) -> Survey:
    """Joins the listings that the cache holds under these names. Refuses a corpus of mostly refused chats."""
    cache.spread(names)
    parts = list(map(cache.read, names))
    abouts = [from_array(part["about"]) for part in parts]
    counts = _Counts()
    for about in abouts:
        for count, unit, cause, first in about["omissions"]:
            counts.add(unit, cause, first, count)
    places, hashes, tokens = (np.concatenate([part[key] for part in parts]) for key in ("places", "hashes", "tokens"))
    for omission in counts.omissions():
        if omission.cause == REFUSED:
            check_few_refused(omission.count, omission.count + len(places), omission.first)
    return Survey(places, hashes, tokens, all(about["is_whole"] for about in abouts), counts.omissions())


def _shuffled(hashes: UInt64[np.ndarray, " documents"]) -> Int[np.ndarray, " documents"]:
    """Returns a random order, in which copies of a document are scattered like any other documents."""
    by_hash = np.argsort(hashes, kind="stable")
    rising = hashes[by_hash]
    copy_numbers = (np.arange(len(rising)) - np.searchsorted(rising, rising)).astype(np.uint64)
    return by_hash[np.argsort(scramble(rising + copy_numbers), kind="stable")]


def progress_bar() -> tqdm:
    """Returns a bar that counts the bytes of text that are read."""
    return tqdm(desc="Reading the text", unit="B", unit_scale=True, delay=2, leave=False)
