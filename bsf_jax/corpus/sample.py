"""A fair sample of a corpus, tokenized once and kept in the cache.

The corpus is first surveyed, which is quick. Its documents are then taken in a random order until there are enough
tokens, and only those are tokenized. The sample depends neither on the number of hosts nor on what the cache held.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt64

from bsf_jax import left_out
from bsf_jax.corpus.cache import Cache, as_array, from_array
from bsf_jax.corpus.hashes import ALL_TRAINED_ON, NOTHING, TRAINED_ON, is_among
from bsf_jax.corpus.survey import Survey, survey_at_random
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.token_ids import IdsOnDisk
from bsf_jax.corpus.token_shards import Catalogue, read_catalogue, tokenize_shards
from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import read_range
from bsf_jax.formats.tensor_header import map_tensors, read_header, serialize
from bsf_jax.formats.windows import Layout, edges_of

_CACHE_VERSION = 6  # raise it when the same files would give other documents, or the cache's files change
# A sample is drawn from at least this much text, and from 16 times its own size at about 4 bytes a token.
_LEAST_SURVEYED_BYTES = 2**29
_SURVEYED_BYTES_PER_TOKEN = 64
_COPIED_TOKENS = 2**26


class Sample:
    """Documents that lie tokenized in the cache. Only what is asked for is read."""

    def __init__(self, cache: Cache, path: Path):
        self.stamp = f"{cache.folder.name}/{path.stem}"  # it changes if the files do
        self._cache = cache  # its folder is safe from deletion while this lives
        self._index = map_tensors(path)
        self._about = from_array(self._index["about"])
        self._text_edges = functools.cache(_read_text_edges)
        self.digest: str = self._about["digest"]
        self.omissions = [left_out.Omission(*omission) for omission in self._about["omissions"]]
        self.special_tokens: int = self._about["special_tokens"]  # that its plain text spells

    def fetch(self) -> bool:
        """Gives every host the sample's other files. Returns whether all of them are still there."""
        names = [f"ids.{self.digest}", *self._about["shards"]]
        return len(self._cache.fetch(*names)) == len(names)

    def token_ids(self) -> IdsOnDisk:
        """Returns the token id of every row."""
        return IdsOnDisk(self._cache.folder / f"ids.{self.digest}", start=self._index["edges"].nbytes)

    def layout(self, context_length: int, added_positions: int) -> Layout:
        """Returns where its documents and windows begin."""
        return Layout(
            document_ids=self._index["ids"],
            document_hashes=self._index["hashes"],
            document_edges=self._index["edges"],
            context_length=context_length,
            marks=self._index["marks"],
            mark_owners=self._index["mark_owners"],
            added_positions=added_positions,
        )

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields some documents, as `formats.documents.pack` gives them."""
        for number, slot in zip(self._index["shards"][ids], self._index["slots"][ids], strict=True):
            path = self._cache.folder / self._about["shards"][number]
            yield read_range(path, *self._text_edges(path)[slot : slot + 2].tolist())


def _read_text_edges(shard: Path) -> Int[np.ndarray, " documents+1"]:
    """Returns the bytes of a shard's file at which its documents begin and end."""
    return read_header(shard)["texts"].start + map_tensors(shard)["texts_edges"]


@dataclasses.dataclass(frozen=True)
class _Choice:
    """The documents of a sample, in the order in which they were drawn."""

    documents: Catalogue
    hashes: UInt64[np.ndarray, " n"]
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
        for path in self._cache.fetch(name):
            if (sample := Sample(self._cache, path)).fetch():
                return sample
        choice = self._choose(max_tokens, trained_on)
        (path,) = self._cache.fetch(hosts.on_first(lambda: self._write(name, choice, max_tokens).name))
        sample = Sample(self._cache, path)
        sample.fetch()
        return sample

    def _choose(self, max_tokens: int, trained_on: UInt64[np.ndarray, " n"]) -> _Choice:
        """Surveys more and more of the corpus, until that holds enough tokens or is all of it."""
        for growth in itertools.count():
            survey = self._survey(max_tokens, 4**growth)
            choice = self._take_first(survey, max_tokens, trained_on)
            tokens = choice.documents.lengths.sum()
            if tokens >= max_tokens or survey.is_whole:
                break
        if not tokens and any(omission.cause == TRAINED_ON for omission in choice.omissions):
            raise BsfError(ALL_TRAINED_ON)
        if not tokens:
            raise BsfError("The text is empty: no file holds a document.")
        return choice

    def _take_first(self, survey: Survey, max_tokens: int, trained_on: UInt64[np.ndarray, " n"]) -> _Choice:
        """Tokenizes documents in the survey's order, in rounds, until their true lengths add up to `max_tokens`."""
        new = survey.select(np.flatnonzero(~is_among(survey.hashes, trained_on)))
        for round_number in itertools.count():
            catalogue = read_catalogue(self._cache, trained_on)
            is_done = is_among(new.addresses, catalogue.addresses)
            entries = np.searchsorted(catalogue.addresses, new.addresses)
            is_wanted = ~is_done
            is_wanted[is_done] = ~catalogue.is_trained_on[entries[is_done]]
            # Each round reads the files again, so it takes some more than the estimates call for.
            lengths = new.tokens.astype(np.float64) / (1.1 * 2**round_number)
            lengths[is_done] = catalogue.lengths[entries[is_done]]
            count = min(len(lengths), int(np.searchsorted((lengths * is_wanted).cumsum(), max_tokens)) + 1)
            missing = np.flatnonzero(~is_done[:count])
            if not len(missing):
                break
            tokenize_shards(self._text, self._cache, new.select(missing))
        chosen = np.flatnonzero(is_wanted[:count])
        counts = {
            TRAINED_ON: len(survey.addresses) - len(new.addresses) + count - len(chosen),
            "no tokens": int(np.sum(lengths[chosen] == 0)),
            f"not drawn for the sample of {max_tokens:,} tokens": len(new.addresses) - count,
        }
        omissions = [left_out.Omission(number, "document", cause) for cause, number in counts.items() if number]
        return _Choice(catalogue.select(entries[chosen]), new.hashes[chosen], survey.omissions + omissions)

    def _survey(self, max_tokens: int, factor: int) -> Survey:
        """Surveys `factor` times as much of the corpus as a sample of this size is usually drawn from."""
        budget = max(_LEAST_SURVEYED_BYTES, _SURVEYED_BYTES_PER_TOKEN * max_tokens)
        return survey_at_random(self._text, self._cache, factor * budget)

    def _numbering(self, addresses: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the order in which the documents at these addresses get their ids: as they lie in the files."""
        return np.argsort(addresses)

    def _write(self, name: str, choice: _Choice, max_tokens: int) -> Path:
        """Writes the sample's token ids in the order of its rows, and then its index, whose path it returns."""
        lengths = choice.documents.lengths.copy()
        lengths[-1] -= max(0, lengths.sum() - max_tokens)
        by_id = self._numbering(choice.documents.addresses)
        ids = np.argsort(by_id)
        is_cut = lengths < choice.documents.lengths
        by_row = np.lexsort((ids, is_cut, choice.hashes))
        by_row = by_row[lengths[by_row] > 0]
        documents = choice.documents._replace(lengths=lengths).select(by_row)
        used, shards = np.unique(choice.documents.shards[by_id], return_inverse=True)
        about = {
            "digest": self._cache.write("ids", _edges_and_ids(documents)).suffix.removeprefix("."),
            "shards": [documents.paths[shard].name for shard in used],
            "omissions": list(map(dataclasses.astuple, choice.omissions)),
            "special_tokens": int(documents.special_counts.sum()),
        }
        index = {
            "about": as_array(about),
            # For documents in the order of their rows:
            "ids": ids[by_row],
            "hashes": choice.hashes[by_row],
            "edges": edges_of(documents.lengths),
            "marks": documents.join("marks", documents.mark_counts, np.uint64),
            "mark_owners": np.arange(len(by_row), dtype=np.int32).repeat(documents.mark_counts),
            # For documents in the order of their ids:
            "shards": shards,
            "slots": choice.documents.slots[by_id],
        }
        return self._cache.write(name, serialize(index))


def _edges_and_ids(documents: Catalogue) -> Iterator[memoryview]:
    """Yields the file of a sample's ids. Its checksum is the digest that jobs record, so its bytes must not change."""
    edges = edges_of(documents.lengths)
    yield edges.data
    for members in np.split(np.arange(len(edges) - 1), np.flatnonzero(np.diff(edges[:-1] // _COPIED_TOKENS)) + 1):
        some = documents.select(members)
        yield some.join("token_ids", some.lengths, np.int32).data
