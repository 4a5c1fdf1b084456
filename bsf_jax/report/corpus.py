"""The encoded text or images, as the page holds them. A passage is then only the number of a row."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.domains import domain_of
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.formats.spelling import Spelling
from bsf_jax.report.packing import data_url

TOKENS_BEFORE = 20  # a passage shows this many tokens before the one that it is about
TOKENS_AFTER = 8
ROWS_PER_PART = 4096
_LISTED = 12


def with_folder_names(encoded: EncodedCorpus) -> EncodedCorpus:
    """Spells each patch as its image's domain, which is its folder's name. Lists and searches then use those names."""
    names, name_of_image = np.unique([domain_of(image) for image in encoded.documents], return_inverse=True)
    spelling = Spelling([f" {name}" for name in names], name_of_image[encoded.codes.document_ids])
    return dataclasses.replace(encoded, spelling=spelling)


def text_parts(encoded: EncodedCorpus) -> Iterator[dict[str, Any]]:
    """Yields the tokens, a few thousand at a time. Parts overlap, so that each holds the whole passages of its rows."""
    for start in range(0, encoded.num_tokens, ROWS_PER_PART):
        rows = slice(max(0, start - TOKENS_BEFORE), start + ROWS_PER_PART + TOKENS_AFTER)
        documents = encoded.codes.document_ids[rows]
        firsts = np.flatnonzero(np.diff(documents, prepend=-1))
        yield {
            "firstRow": rows.start,
            "tokens": encoded.tokens(rows),
            "starts": firsts.tolist(),
            "origins": [encoded.documents[document].origin for document in documents[firsts]],
        }


def image_parts(encoded: EncodedCorpus) -> Iterator[dict[str, Any]]:
    """Yields each image in the order of the rows. Its `url` is None if the codes hold no picture of it."""
    for document in encoded.codes.document_ids[:: len(encoded.vocabulary)].tolist():
        jpeg = encoded.pictures(document) if encoded.pictures else b""
        yield {"origin": encoded.documents[document].origin, "url": data_url(jpeg, "image/jpeg") if jpeg else None}


def corpus_facts(encoded: EncodedCorpus) -> dict[str, Any]:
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
        "domains": domains.most_common(_LISTED),
        "domain_count": len(domains),
        "sources": [source for source, _ in sources.most_common(3)],
        "source_count": len(sources),
    }


def _source_of(origin: str, is_image: bool) -> str:
    """Returns the folder of an image's path, or the file's name in an origin such as "data/news.jsonl:17"."""
    folder, _, name = origin.rpartition("/")
    return folder.rpartition("/")[2] if is_image else name.partition(":")[0]
