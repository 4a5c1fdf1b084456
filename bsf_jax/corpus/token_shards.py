"""Tokenized documents in the cache. Each shard holds some documents' ids and text, and any sample may use them."""

import hashlib
import itertools
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64
from tqdm import tqdm

from bsf_jax.corpus.cache import Cache
from bsf_jax.corpus.hashes import is_among
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenized, Tokenizer
from bsf_jax.devices import hosts
from bsf_jax.formats import documents
from bsf_jax.formats.windows import edges_of

_log = logging.getLogger(__name__)
_SHARD_TOKENS = 2**22  # the most that a kill loses on each host
_BYTES_PER_TOKEN = 11  # 4 in a shard, 4 in the sample's ids, and about 3 of compressed text


class Catalogue(NamedTuple):
    """The documents that have been tokenized, by rising place."""

    names: list[str]  # of the shards
    places: Int[np.ndarray, " documents"]
    lengths: Int[np.ndarray, " documents"]
    is_trained_on: Bool[np.ndarray, " documents"]  # as its marks tell
    shards: Int[np.ndarray, " documents"]
    slots: Int[np.ndarray, " documents"]  # each one's number in its shard
    special_counts: Int[np.ndarray, " documents"]  # of the special tokens that plain text spells


def read_catalogue(cache: Cache, trained_on: UInt64[np.ndarray, " n"]) -> Catalogue:
    """Gives every host the shards that any has, and lists their documents."""
    names = cache.names("shard-")
    cache.spread(names)
    columns = [[np.empty(0, dtype)] for dtype in (np.int64, np.int64, bool, np.int32, np.int32, np.int32)]
    for number, name in enumerate(names):
        shard = cache.read(name)
        slots = np.arange(len(shard["places"]), dtype=np.int32)
        is_trained_on = np.logical_or.reduceat(is_among(shard["marks"], trained_on), shard["mark_edges"][:-1])
        lengths = np.diff(shard["token_edges"])
        found = shard["places"], lengths, is_trained_on, np.full_like(slots, number), slots, shard["special_counts"]
        for column, values in zip(columns, found, strict=True):
            column.append(np.array(values))  # a copy, so that the file is closed
    places, *others = map(np.concatenate, columns)
    places, firsts = np.unique(places, return_index=True)  # two jobs may have tokenized the same document
    return Catalogue(names, places, *(column[firsts] for column in others))


def tokenize_shards(
    text: TextFiles,
    cache: Cache,
    places: Int[np.ndarray, " n"],
    hashes: UInt64[np.ndarray, " n"],
    tokens: Float[np.ndarray, " n"],
) -> None:
    """Tokenizes the documents at some places. Each host takes a stretch, so that it reads few of the files."""
    order = np.argsort(places)
    starts = tokens[order].cumsum(dtype=np.float64) - tokens[order]
    total = float(tokens.sum(dtype=np.float64))
    host_count = len(hosts.gather(lambda: cache.check_space(round(_BYTES_PER_TOKEN * total))))
    is_mine = (starts * host_count // (total + 1)) == hosts.my_share(list(range(host_count)))[0]
    mine = order[is_mine]
    if total > _SHARD_TOKENS:
        _log.info(f"Tokenizing about {total:,.0f} tokens into {cache.folder}. Later commands will reuse them.")

    def work() -> None:
        tokenized = text.tokenizer.tokenize(text.read_again(places[mine], hashes[mine]))
        shards = np.split(mine, np.flatnonzero(np.diff(starts[is_mine] // _SHARD_TOKENS)) + 1)
        with tqdm(tokenized, total=len(mine), desc="Tokenizing", unit="doc", delay=2, leave=False) as progress:
            counted = iter(progress)
            for members in filter(len, shards):
                _write_shard(cache, text.tokenizer, places[members], itertools.islice(counted, len(members)))

    hosts.gather(work)


def _write_shard(
    cache: Cache, tokenizer: Tokenizer, places: Int[np.ndarray, " n"], tokenized: Iterable[Tokenized]
) -> None:
    ids = []
    texts = []
    marks = []
    special_counts = []
    for each in tokenized:
        ids.append(each.token_ids)
        texts.append(documents.pack(each.document, each.token_lengths))
        marks.append(tokenizer.marks(each))
        is_plain_text = not (each.document.is_chat or each.came_as_ids)
        special_counts.append(tokenizer.count_special(each.token_ids) if is_plain_text else 0)
    arrays = {
        "places": places,
        "special_counts": np.array(special_counts, np.int32),
        "marks": np.concatenate(marks),
        "mark_edges": edges_of(np.array(list(map(len, marks)))),
        "token_ids": np.concatenate(ids),
        "token_edges": edges_of(np.array(list(map(len, ids)))),
        "texts": np.frombuffer(b"".join(texts), np.uint8),
        "text_edges": edges_of(np.array(list(map(len, texts)))),
    }
    cache.write(f"shard-{hashlib.sha256(places.data).hexdigest()[:32]}", arrays)
