"""Documents as token ids, laid out in windows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax.formats.windows import Layout, edges_of


@dataclasses.dataclass(frozen=True)
class Corpus:
    token_ids: Int[np.ndarray, " N"]  # those of text are memory-mapped
    layout: Layout


def lay_out(documents: Sequence[Int[np.ndarray, " tokens"]], hashes: Sequence[bytes], context_length: int) -> Corpus:
    """Lays out documents that are in memory. A document's id is its place in `documents`."""
    document_hashes = np.frombuffer(b"".join(hashes), "<u8")
    lengths = np.array([len(document) for document in documents])
    order = np.argsort(document_hashes, kind="stable")
    order = order[lengths[order] > 0]
    layout = Layout(order, document_hashes[order], edges_of(lengths[order]), context_length)
    return Corpus(np.concatenate([documents[i] for i in order]), layout)


def encode(tokenizer: Any, texts: list[str], is_chat: bool = False, **options: Any) -> Any:
    """Tokenizes texts. One that spells out "<|endoftext|>" gets those characters, not an attention sink."""
    plain = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(texts, split_special_tokens=not is_chat, **plain, **options)
