"""What the page holds of the corpus: its quoted text or images, its words, and some facts. No folder is named."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.word_index import Hits, WordIndex
from bsf_jax.analysis.measures.domains import domain_of
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.formats.spelling import Spelling
from bsf_jax.report.packing import data_url, rounded
from bsf_jax.report.quotes import TOKENS_AFTER, TOKENS_BEFORE, Quotes

PLACES_PER_PART = 4096
WORDS_PER_PART = 256
_MOST_HITS = 50
_HITS_PER_USE = 8  # a rare word keeps fewer, since most words are rare
_LISTED_DOMAINS = 12
_NAME_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.:-]+")


def file_name(path: str) -> str:
    """Returns the last part of a path, or of an origin such as "data/news.jsonl:17"."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def model_name(name: str, is_local: bool = False) -> str:
    """Returns a model's name on the Hub as it is, and only the last part of a model's folder.

    >>> model_name("openai-community/gpt2"), model_name("/home/ada/models/gpt2/")
    ('openai-community/gpt2', 'gpt2')
    """
    if is_local or not _NAME_ON_THE_HUB.fullmatch(name) or Path(name).exists():
        return file_name(name)
    return name


def with_folder_names(encoded: EncodedCorpus) -> EncodedCorpus:
    """Spells each patch as its image's domain, which is its folder's name. Lists and searches then use those names."""
    names, name_of_image = np.unique([domain_of(image) for image in encoded.documents], return_inverse=True)
    spelling = Spelling([f" {name}" for name in names], name_of_image[encoded.codes.document_ids])
    return dataclasses.replace(encoded, spelling=spelling)


def text_parts(encoded: EncodedCorpus, quotes: Quotes) -> Iterator[dict[str, Any]]:
    """Yields the quoted tokens, a few thousand at a time. Parts overlap, so that each holds its passages whole."""
    for start in range(0, len(quotes.rows), PLACES_PER_PART):
        places = slice(max(0, start - TOKENS_BEFORE), start + PLACES_PER_PART + TOKENS_AFTER)
        rows = quotes.rows[places]
        firsts = np.flatnonzero(np.diff(quotes.excerpts[places], prepend=-1))
        documents = encoded.codes.document_ids[rows[firsts]]
        yield {
            "firstPlace": places.start,
            "tokens": encoded.tokens(rows),
            "starts": firsts.tolist(),
            "origins": [file_name(encoded.documents[document].origin) for document in documents],
        }


def image_parts(encoded: EncodedCorpus, quotes: Quotes) -> Iterator[dict[str, Any]]:
    """Yields each quoted image. Its `url` is None if the codes hold no picture of it."""
    for document in encoded.codes.document_ids[quotes.rows[:: len(encoded.vocabulary)]].tolist():
        jpeg = encoded.pictures(document) if encoded.pictures else b""
        origin = file_name(encoded.documents[document].origin)
        yield {"origin": origin, "url": data_url(jpeg, "image/jpeg") if jpeg else None}


def hit_parts(index: WordIndex) -> Iterator[list[dict[str, Any]]]:
    """Yields the best blocks for each word, in the order of `index.words`, a few hundred words at a time."""
    for start in range(0, len(index.words), WORDS_PER_PART):
        stop = start + WORDS_PER_PART
        yield list(map(_best_hits, index.hits(start, stop), index.counts[start:stop]))


def corpus_facts(encoded: EncodedCorpus, quotes: Quotes) -> dict[str, Any]:
    """Returns what the first page says of the corpus: its size, and its largest domains and files by tokens."""
    tokens = np.bincount(encoded.codes.document_ids)
    domains = collections.Counter[str]()
    sources = collections.Counter[str]()
    for number in np.flatnonzero(tokens).tolist():
        document = encoded.documents[number]
        domains[domain_of(document)] += int(tokens[number])
        sources[_source_of(document.origin, is_image=bool(patch_grid(encoded.vocabulary)))] += int(tokens[number])
    del domains[""]
    return {
        "documents": np.count_nonzero(tokens),
        "masked": int((~encoded.codes.kept).sum()),
        "quoted_share": len(quotes.rows) / encoded.num_tokens,
        "domains": domains.most_common(_LISTED_DOMAINS),
        "domain_count": len(domains),
        "sources": [source for source, _ in sources.most_common(3)],
        "source_count": len(sources),
    }


def _best_hits(hits: Hits, uses: int) -> dict[str, Any]:
    kept = slice(min(_MOST_HITS, _HITS_PER_USE * uses))
    return {
        "total": len(hits.blocks),
        "blocks": hits.blocks[kept].tolist(),
        "scores": rounded(hits.shares[kept] * hits.precisions[kept], 5),
        "firings": rounded(uses * hits.shares[kept]),
    }


def _source_of(origin: str, is_image: bool) -> str:
    """Returns the name of an image's own folder, or of the file in an origin such as "data/news.jsonl:17"."""
    if is_image:
        return PureWindowsPath(origin).parent.name  # which takes both kinds of slash
    return re.sub(r"(:|, row )\d+$", "", file_name(origin))
