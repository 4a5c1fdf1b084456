"""Tokenized documents in the cache. Each shard holds some documents' ids and text, and any sample may use them."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, UInt64
from tqdm import tqdm

from bsf_jax.corpus.cache import Cache
from bsf_jax.corpus.hashes import is_among
from bsf_jax.corpus.survey import Survey
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenized, Tokenizer
from bsf_jax.devices import hosts
from bsf_jax.formats import documents
from bsf_jax.formats.tensor_header import map_tensors, serialize
from bsf_jax.formats.windows import edges_of

_log = logging.getLogger(__name__)
_SHARD_TOKENS = 2**22  # the most that a kill loses on each host
_BYTES_PER_TOKEN = 11  # 4 in a shard, 4 in the sample's ids, and about 3 of compressed text


class Catalogue(NamedTuple):
    """Some documents that have been tokenized, and where each lies."""

    paths: list[Path]  # of the shards
    addresses: Int[np.ndarray, " documents"]
    lengths: Int[np.ndarray, " documents"]
    mark_counts: Int[np.ndarray, " documents"]
    special_counts: Int[np.ndarray, " documents"]  # of the special tokens that plain text spells
    is_trained_on: Bool[np.ndarray, " documents"]  # as its marks tell
    shards: Int[np.ndarray, " documents"]
    slots: Int[np.ndarray, " documents"]  # each one's number in its shard

    def select(self, documents: Int[np.ndarray, " n"]) -> "Catalogue":
        """Returns the catalogue of some of its documents, in the order given."""
        return Catalogue(self.paths, *(column[documents] for column in self[1:]))

    def join(self, name: str, counts: Int[np.ndarray, " documents"], dtype: type) -> np.ndarray:
        """Returns the first `counts` of each document's `token_ids` or `marks`, end to end."""
        edges = edges_of(counts)
        joined: np.ndarray = np.empty(edges[-1], dtype)
        for number in np.unique(self.shards):
            shard = map_tensors(self.paths[number])
            members = np.flatnonzero(self.shards == number)
            sources = shard[f"{name}_edges"][self.slots[members]]
            for source, start, stop in zip(sources, edges[members], edges[members + 1], strict=True):
                joined[start:stop] = shard[name][source : source + stop - start]
        return joined


def read_catalogue(cache: Cache, trained_on: UInt64[np.ndarray, " n"]) -> Catalogue:
    """Gives every host the shards that any has, and lists their documents by rising address."""
    paths = cache.fetch("shard")
    parts = [[np.empty(0, dtype) for dtype in (np.int64, np.int64, np.int32, np.int32, bool, np.int32, np.int32)]]
    for number, shard in enumerate(map(map_tensors, paths)):
        slots = np.arange(len(shard["addresses"]), dtype=np.int32)
        part = Catalogue(
            paths,
            addresses=shard["addresses"].copy(),  # so that the file is closed
            lengths=np.diff(shard["token_ids_edges"]),
            mark_counts=np.diff(shard["marks_edges"]).astype(np.int32),
            special_counts=shard["special_counts"].copy(),
            is_trained_on=np.logical_or.reduceat(is_among(shard["marks"], trained_on), shard["marks_edges"][:-1]),
            shards=np.full_like(slots, number),
            slots=slots,
        )
        parts.append(list(part[1:]))
    catalogue = Catalogue(paths, *map(np.concatenate, zip(*parts, strict=True)))
    _, firsts = np.unique(catalogue.addresses, return_index=True)  # two jobs may have tokenized the same document
    return catalogue.select(firsts)


def tokenize_shards(text: TextFiles, cache: Cache, wanted: Survey) -> None:
    """Tokenizes some documents. Each host takes those that lie side by side, so that it reads few of the files."""
    addresses, hashes, tokens, *_ = wanted.select(np.argsort(wanted.addresses))
    starts = tokens.cumsum(dtype=np.float64) - tokens
    total = float(tokens.sum(dtype=np.float64))
    host_count = len(hosts.gather(lambda: cache.check_space(round(_BYTES_PER_TOKEN * total))))
    mine = np.flatnonzero(starts * host_count // (total + 1) == jax.process_index())
    if total > _SHARD_TOKENS:
        _log.info(f"Tokenizing about {total:,.0f} tokens into {cache.folder}. Later commands will reuse them.")

    def work() -> None:
        tokenized = text.tokenizer.tokenize(text.read_again(addresses[mine], hashes[mine]))
        shards = np.split(mine, np.flatnonzero(np.diff(starts[mine] // _SHARD_TOKENS)) + 1)
        with tqdm(tokenized, total=len(mine), desc="Tokenizing", unit="doc", delay=2, leave=False) as progress:
            counted = iter(progress)
            for members in filter(len, shards):
                _write_shard(cache, text.tokenizer, addresses[members], itertools.islice(counted, len(members)))

    hosts.gather(work)


def _write_shard(
    cache: Cache, tokenizer: Tokenizer, addresses: Int[np.ndarray, " n"], tokenized: Iterable[Tokenized]
) -> None:
    lists: dict[str, list[np.ndarray]] = {"token_ids": [], "marks": [], "texts": []}
    special_counts = []
    for each in tokenized:
        lists["token_ids"].append(each.token_ids)
        lists["marks"].append(tokenizer.marks(each))
        lists["texts"].append(np.frombuffer(documents.pack(each.document, each.token_lengths), np.uint8))
        is_plain_text = not (each.document.is_chat or each.came_as_ids)
        special_counts.append(tokenizer.count_special(each.token_ids) if is_plain_text else 0)
    arrays = {"addresses": addresses, "special_counts": np.array(special_counts, np.int32)}
    for name, pieces in lists.items():
        arrays[name] = np.concatenate(pieces)
        arrays[f"{name}_edges"] = edges_of(np.array(list(map(len, pieces))))
    cache.write("shard", serialize(arrays))
