"""A fair sample of a corpus, tokenized once and kept in the cache.

The corpus is first surveyed, which is quick. Its documents are then taken in a random order until there are enough
tokens, and only those are tokenized. The sample depends neither on the number of hosts nor on what the cache held.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from bsf_jax import left_out
from bsf_jax.corpus.cache import Cache, as_array, from_array
from bsf_jax.corpus.hashes import ALL_TRAINED_ON, NOTHING, TRAINED_ON, is_among
from bsf_jax.corpus.survey import Survey, survey_at_random
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.token_ids import Corpus, IdsOnDisk
from bsf_jax.corpus.token_shards import Catalogue, read_catalogue, tokenize_shards
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import read_range
from bsf_jax.formats.tensor_header import make_header, read_header
from bsf_jax.formats.windows import Layout, edges_of, ranges

_CACHE_VERSION = 4  # raise it when the same files would give other documents, or the cache's files change
# A sample is drawn from at least this much text, and from 16 times its own size at about 4 bytes a token.
_LEAST_SURVEYED_BYTES = 2**29
_SURVEYED_BYTES_PER_TOKEN = 64
_COPIED_TOKENS = 2**26


class Sample:
    """Documents that lie tokenized in the cache. Only what is asked for is read."""

    def __init__(self, cache: Cache, name: str):
        self.stamp = f"{cache.folder.name}/{name}"  # it changes if the files do
        self._cache = cache
        self._index = cache.read(name)
        self._about = from_array(self._index["about"])
        self._text_edges = functools.cache(self._read_text_edges)
        self.digest: str = self._about["digest"]
        self.files: list[str] = [f"ids-{self.digest}", *self._about["shards"]]
        self.omissions = [left_out.Omission(*omission) for omission in self._about["omissions"]]
        self.special_tokens: int = self._about["special_tokens"]  # that its plain text spells

    def corpus(self, context_length: int, added_positions: int) -> Corpus:
        """Returns the ids, laid out in windows."""
        index = self._index
        layout = Layout(
            document_ids=index["ids"],
            document_hashes=index["hashes"],
            document_edges=index["edges"],
            context_length=context_length,
            marks=index["marks"],
            mark_owners=index["mark_owners"],
            added_positions=added_positions,
        )
        return Corpus(IdsOnDisk(self._cache.path(self.files[0])), layout)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them."""
        for number, slot in zip(self._index["shards"][ids], self._index["slots"][ids], strict=True):
            name = self._about["shards"][number]
            start, stop = self._text_edges(name)[slot : slot + 2].tolist()
            yield read_range(self._cache.path(name), start, stop)

    def _read_text_edges(self, name: str) -> Int[np.ndarray, " documents+1"]:
        """Returns the bytes of a shard's file at which its documents begin and end."""
        return read_header(self._cache.path(name))["texts"].start + self._cache.read(name)["text_edges"]


class _Choice(NamedTuple):
    """The documents of a sample, in the order in which they were drawn."""

    hashes: UInt64[np.ndarray, " n"]
    entries: Int[np.ndarray, " n"]  # in the catalogue
    by_id: Int[np.ndarray, " n"]  # the order in which they are numbered
    catalogue: Catalogue
    omissions: list[left_out.Omission]


class Sampler:
    """Draws samples from some files of text. Every host must open it, and draw from it, at the same points."""

    def __init__(self, text: TextFiles):
        self._text = text
        key = _CACHE_VERSION, type(self).__name__, text.stamp, text.tokenizer.digest()
        self._cache = Cache(hashlib.sha256(repr(key).encode()).hexdigest()[:32])

    def draw(self, max_tokens: int, trained_on: UInt64[np.ndarray, " n"] = NOTHING) -> Sample:
        """Draws up to `max_tokens`. It passes over documents whose hashes are in `trained_on`, which is sorted."""
        name = f"sample-{max_tokens}-{hashlib.sha256(trained_on.data).hexdigest()[:16]}"
        if self._cache.spread([name]):
            sample = Sample(self._cache, name)
            if self._cache.spread(sample.files):
                return sample
            hosts.gather(lambda: self._cache.discard(name))  # some of its files were deleted
        choice = self._choose(max_tokens, trained_on)
        hosts.on_first(lambda: _write_sample(self._cache, name, choice, max_tokens))
        self._cache.spread([name])
        self._cache.spread(Sample(self._cache, name).files)
        return Sample(self._cache, name)

    def _choose(self, max_tokens: int, trained_on: UInt64[np.ndarray, " n"]) -> _Choice:
        """Surveys more and more of the corpus, until that holds enough tokens or is all of it."""
        for growth in itertools.count():
            survey = self._survey(max_tokens, 4**growth)
            choice = self._take_first(survey, max_tokens, trained_on)
            tokens = choice.catalogue.lengths[choice.entries].sum()
            if tokens >= max_tokens or survey.is_whole:
                break
        if not tokens and any(omission.cause == TRAINED_ON for omission in choice.omissions):
            raise BsfError(ALL_TRAINED_ON)
        if not tokens:
            raise BsfError("The text is empty: no file holds a document.")
        return choice

    def _take_first(self, survey: Survey, max_tokens: int, trained_on: UInt64[np.ndarray, " n"]) -> _Choice:
        """Tokenizes documents in the survey's order, in rounds, until their true lengths add up to `max_tokens`."""
        is_new = ~is_among(survey.hashes, trained_on)
        places = survey.places[is_new]
        hashes = survey.hashes[is_new]
        estimates = survey.tokens[is_new]
        for round_number in itertools.count():
            catalogue = read_catalogue(self._cache, trained_on)
            is_done = is_among(places, catalogue.places)
            entries = np.searchsorted(catalogue.places, places)
            is_wanted = ~is_done
            is_wanted[is_done] = ~catalogue.is_trained_on[entries[is_done]]
            # Each round reads the files again, so it takes some more than the estimates call for.
            lengths = estimates.astype(np.float64) / (1.1 * 2**round_number)
            lengths[is_done] = catalogue.lengths[entries[is_done]]
            count = min(len(places), int(np.searchsorted((lengths * is_wanted).cumsum(), max_tokens)) + 1)
            missing = np.flatnonzero(~is_done[:count])
            if not len(missing):
                break
            tokenize_shards(self._text, self._cache, places[missing], hashes[missing], estimates[missing])
        chosen = np.flatnonzero(is_wanted[:count])
        counts: dict[str, Any] = {
            TRAINED_ON: np.count_nonzero(~is_new) + count - len(chosen),
            "no tokens": np.count_nonzero(lengths[chosen] == 0),
            f"not drawn for the sample of {max_tokens:,} tokens": len(places) - count,
        }
        omissions = [left_out.Omission(int(number), "document", cause) for cause, number in counts.items() if number]
        by_id = self._numbering(entries[chosen])
        return _Choice(hashes[chosen], entries[chosen], by_id, catalogue, survey.omissions + omissions)

    def _survey(self, max_tokens: int, factor: int) -> Survey:
        """Surveys `factor` times as much of the corpus as a sample of this size is usually drawn from."""
        budget = max(_LEAST_SURVEYED_BYTES, _SURVEYED_BYTES_PER_TOKEN * max_tokens)
        return survey_at_random(self._text, self._cache, factor * budget)

    def _numbering(self, entries: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Numbers the documents as they lie in the files."""
        return np.argsort(entries)


def _write_sample(cache: Cache, name: str, choice: _Choice, max_tokens: int) -> None:
    """Writes the sample's ids in the order of its rows, and then its index."""
    catalogue = choice.catalogue
    lengths = catalogue.lengths[choice.entries]
    excess = max(0, lengths.sum() - max_tokens)
    lengths[-1] -= excess
    by_id = choice.by_id
    ids = np.argsort(by_id)
    is_cut = (np.arange(len(lengths)) == len(lengths) - 1) & (excess > 0)
    by_row = np.lexsort((ids, is_cut, choice.hashes))
    by_row = by_row[lengths[by_row] > 0]
    edges = edges_of(lengths[by_row])
    used, shards = np.unique(catalogue.shards[choice.entries[by_id]], return_inverse=True)
    about = {
        "digest": _write_ids(cache, catalogue, choice.entries[by_row], edges),
        "shards": [catalogue.names[shard] for shard in used],
        "omissions": list(map(dataclasses.astuple, choice.omissions)),
        "special_tokens": int(catalogue.special_counts[choice.entries].sum()),
    }
    index = {
        "about": as_array(about),
        # For documents in the order of their rows:
        "ids": ids[by_row],
        "hashes": choice.hashes[by_row],
        "edges": edges,
        **_marks(cache, catalogue, choice.entries[by_row]),
        # For documents in the order of their ids:
        "shards": shards,
        "slots": catalogue.slots[choice.entries[by_id]],
    }
    cache.write(name, index)


def _marks(cache: Cache, catalogue: Catalogue, entries: Int[np.ndarray, " n"]) -> dict[str, np.ndarray]:
    """Returns the marks of some documents, and which of them each belongs to."""
    marks = []
    owners = []
    shards = catalogue.shards[entries]
    for number in np.unique(shards):
        shard = cache.read(catalogue.names[number])
        members = np.flatnonzero(shards == number).astype(np.int32)
        slots = catalogue.slots[entries[members]]
        starts = shard["mark_edges"][slots]
        stops = shard["mark_edges"][slots + 1]
        marks.append(shard["marks"][ranges(starts, stops)])
        owners.append(members.repeat(stops - starts))
    # In an order that does not depend on how the documents were dealt into shards.
    order = np.argsort(np.concatenate(owners), kind="stable")
    return {"marks": np.concatenate(marks)[order], "mark_owners": np.concatenate(owners)[order]}


def _write_ids(
    cache: Cache, catalogue: Catalogue, entries: Int[np.ndarray, " n"], edges: Int[np.ndarray, " n+1"]
) -> str:
    """Copies the documents' ids from their shards into one file, a stretch at a time. Returns their digest."""
    digest = hashlib.sha256(edges.data)
    with cache.scratch() as file:
        file.write(make_header({"token_ids": (np.dtype(np.int32), (int(edges[-1]),))}))
        for stretch in np.split(np.arange(len(entries)), np.flatnonzero(np.diff(edges[:-1] // _COPIED_TOKENS)) + 1):
            local_edges = edges[stretch[0] : stretch[-1] + 2] - edges[stretch[0]]
            token_ids = np.empty(local_edges[-1], np.int32)
            shards = catalogue.shards[entries[stretch]]
            for number in np.unique(shards):
                shard = cache.read(catalogue.names[number])
                members = np.flatnonzero(shards == number)
                sources = shard["token_edges"][catalogue.slots[entries[stretch[members]]]]
                for source, start, stop in zip(sources, local_edges[members], local_edges[members + 1], strict=True):
                    token_ids[start:stop] = shard["token_ids"][source : source + stop - start]
            digest.update(token_ids.data)
            file.write(token_ids.data)
        cache.publish(file, f"ids-{digest.hexdigest()[:16]}")
    return digest.hexdigest()[:16]
