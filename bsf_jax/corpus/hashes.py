"""The 64-bit hashes by which documents and rows of activations are known."""

import hashlib

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from bsf_jax.formats.documents import Document

NOTHING: UInt64[np.ndarray, " 0"] = np.empty(0, np.uint64)
TRAINED_ON = "a dictionary was trained on the same data"
ALL_TRAINED_ON = "A dictionary was trained on all of this data. Give other data, with --data or --text."
_MOST_COLUMNS = 128
_SPAN_TOKENS = 32
_TOKENS_PER_SPAN = 64


def content_of(document: Document) -> bytes:
    """Returns the document's text, or its ids. Either takes about 4 bytes a token."""
    return document.text.encode() if document.token_ids is None else document.token_ids.astype("<i4").tobytes()


def hash_of(content: bytes) -> int:
    """Returns the first 8 bytes of the SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def row_hashes(rows: Float[np.ndarray, "N d"]) -> UInt64[np.ndarray, " N"]:
    """Hashes up to 128 evenly spaced columns of each row, as float32."""
    columns = rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]
    bits = np.ascontiguousarray(columns, np.float32).view(np.uint32).astype(np.uint64)
    return scramble(bits @ _WEIGHTS[: bits.shape[1]])


def span_hashes(token_ids: Int[np.ndarray, " T"], openings: Int[np.ndarray, " m"]) -> UInt64[np.ndarray, " n"]:
    """Hashes spans of 32 tokens: those that start at `openings`, and about one more for every 64 tokens.

    A span's own first tokens decide whether it is taken. So it is taken again wherever the text is cut or joined.
    """
    ids = token_ids.astype(np.uint64)
    count = max(0, len(ids) - _SPAN_TOKENS + 1)
    firsts = scramble((ids[:count] << 40) + (ids[1 : count + 1] << 20) + ids[2 : count + 2])
    starts = np.union1d(np.flatnonzero(firsts % _TOKENS_PER_SPAN == 0), openings[openings < count])
    return scramble(ids[starts[:, None] + np.arange(_SPAN_TOKENS)] @ _WEIGHTS[:_SPAN_TOKENS])


def scramble(numbers: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """Maps numbers one to one, to others that look random. It is the SplitMix64 generator."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)


_WEIGHTS = scramble(np.arange(_MOST_COLUMNS, dtype=np.uint64))


def is_among(hashes: UInt64[np.ndarray, " n"], rising: UInt64[np.ndarray, " m"]) -> Bool[np.ndarray, " n"]:
    """Like `np.isin`, for a set that is already sorted."""
    if not len(rising):
        return np.zeros(len(hashes), bool)
    return rising[np.searchsorted(rising, hashes).clip(max=len(rising) - 1)] == hashes
