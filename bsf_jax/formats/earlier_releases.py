"""What the files of version 0.1 lack, and how it is worked out. `site.UNRECORDED` stands for their delimiters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int

MARK = "\N{REPLACEMENT CHARACTER}"
_SPACES = re.compile(b" +")
_MOST_PATHS = 8


def with_compute_dtype(header: dict[str, Any]) -> dict[str, Any]:
    """Returns a dictionary's header with `compute_dtype` at the top. Version 0.1 has it only under `data`."""
    return {"compute_dtype": header.get("data", {}).get("compute_dtype")} | header


def lines_without_index(lines: Iterator[bytes], ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
    """Yields the lines of some documents, from a file that has no index and so must be read from its start."""
    wanted = set(ids.tolist())
    return (
        line for number, line in enumerate(itertools.islice(lines, max(wanted, default=-1) + 1)) if number in wanted
    )


def ends_by_bytes(text: str, token_ids: list[int], vocabulary: Sequence[str]) -> Int[np.ndarray, " tokens"] | None:
    """Returns the character at which each token ends, or None if the tokens do not spell the text byte for byte.

    Version 0.1 saved only what each token decodes to alone. That may lack its space, and it has a replacement mark for
    part of a character. A mark stands for one to three bytes, so this follows several paths until the wrong ones fail.
    """
    content = text.encode()
    single_bytes = _single_bytes(vocabulary) if any(vocabulary[token] == MARK for token in token_ids) else []
    # For each token, and each byte at which it may end: the path's unlikely steps, and where the token before ends.
    steps = [{0: (0, 0)}]
    for token in token_ids:
        piece = vocabulary[token]
        reached: dict[int, tuple[int, int]] = {}
        for start, (cost, _) in steps[-1].items():
            for first, stop in _spans(content, start, piece):
                is_unlikely = piece == MARK and (stop - first == 1) != (token in single_bytes)
                if stop not in reached or cost + is_unlikely < reached[stop][0]:
                    reached[stop] = cost + is_unlikely, start
        if not reached:
            return None
        likeliest_first = sorted(reached.items(), key=lambda item: item[1])
        steps.append(dict(likeliest_first[:_MOST_PATHS]))

    # Follow the likeliest path back from the last token.
    stops = [next(iter(steps[-1]))]
    for step in reversed(steps[2:]):
        _, previous_stop = step[stops[-1]]
        stops.append(previous_stop)
    # In UTF-8, a byte that continues a character starts with the bits 10.
    starts_character = np.frombuffer(content + b" ", np.uint8) & 0xC0 != 0x80
    return starts_character.cumsum()[stops[::-1]] - 1


def _spans(content: bytes, start: int, piece: str) -> list[tuple[int, int]]:
    """Returns each span of bytes that decodes to the piece. It begins at `start`, or else after any spaces there."""
    longest = len(piece.encode())
    stops = range(start + longest - 2 * piece.count(MARK), min(start + longest, len(content)) + 1)
    spans = [(start, stop) for stop in stops if content[start:stop].decode(errors="replace") == piece]
    if not spans and (spaces := _SPACES.match(content, start)):
        return _spans(content, spaces.end(), piece)
    return spans


def _single_bytes(vocabulary: Sequence[str]) -> list[int]:
    """Returns the tokens for the 128 bytes beyond ASCII. Most vocabularies list all single bytes before any merges."""
    tokens = itertools.dropwhile(lambda item: item[1] != MARK, enumerate(vocabulary))
    alphabet = itertools.takewhile(lambda item: item[1] == MARK or len(item[1].encode()) == 1, tokens)
    return [token for token, piece in alphabet if piece == MARK][:128]
