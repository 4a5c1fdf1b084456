"""Finds tokens in their text, without the tokenizer, for files that do not hold the tokenizer's offsets.

The first release saved only what each token decodes to alone. That may lack its space, its capital and its accents.
It has a replacement mark for part of a character, and a name such as [UNK] for text that the tokenizer does not know.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

_MARK = "\N{REPLACEMENT CHARACTER}"
_SPACES = re.compile(b" +")
# WordPiece takes each Chinese character and each mark of punctuation for a word.
_CHINESE = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_WORDS = re.compile(r"\S+"), re.compile(rf"[^\W{_CHINESE}]+|\S")
_UNKNOWN = ("<unk>", "[UNK]")
_MOST_PATHS = 8
_LANDMARK_TOKENS = 3  # how many known tokens are searched for, to find where unknown ones end


class Aligner:
    """Finds the characters that each token spells. `vocabulary` holds what each token decodes to alone."""

    def __init__(self, vocabulary: Sequence[str]):
        self._vocabulary = vocabulary

    def token_lengths(self, text: str, token_ids: list[int]) -> Int[np.ndarray, " tokens"]:
        """Returns how many characters of the text each token spells. The tokens may cover only its start."""
        pieces = [self._vocabulary[token] for token in token_ids]
        if text.startswith("".join(pieces)):
            return np.array(list(map(len, pieces)), np.int32)
        ends = self._ends_by_bytes(text, token_ids)
        if ends is None:
            ends = _ends_by_letters(text, pieces)
        return np.diff(ends, prepend=0)

    def _ends_by_bytes(self, text: str, token_ids: list[int]) -> Int[np.ndarray, " tokens"] | None:
        """Returns the character at which each token ends, or None if the tokens do not spell the text byte for byte.

        A replacement mark stands for one to three bytes. So this follows several paths, until the wrong ones fail.
        """
        content = text.encode()
        # For each token, and each byte at which it may end: the path's unlikely steps, and where the token before ends.
        steps = [{0: (0, 0)}]
        for token in token_ids:
            reached: dict[int, tuple[int, int]] = {}
            for start, (cost, _) in steps[-1].items():
                for stop, is_unlikely in self._stops(content, start, token):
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

    def _stops(self, content: bytes, start: int, token: int) -> Iterator[tuple[int, bool]]:
        """Yields the bytes at which a token may end, and whether each is unlikely."""
        piece = self._vocabulary[token]
        longest = len(piece.encode())
        firsts = [start]
        if spaces := _SPACES.match(content, start):  # a decoded token may lack its space
            firsts.append(spaces.end())
        for first in firsts:
            sizes = [
                size
                for size in range(longest - 2 * piece.count(_MARK), min(longest, len(content) - first) + 1)
                if content[first : first + size].decode(errors="replace") == piece
            ]
            for size in sizes:
                is_unlikely = piece == _MARK and (size == 1) != (token in self._single_bytes)
                yield first + size, is_unlikely
            if sizes:
                return

    @functools.cached_property
    def _single_bytes(self) -> set[int]:
        """The tokens for the 128 bytes beyond ASCII. Most vocabularies list all single bytes before any merges."""
        tokens = itertools.dropwhile(lambda item: item[1] != _MARK, enumerate(self._vocabulary))
        alphabet = itertools.takewhile(lambda item: item[1] == _MARK or len(item[1].encode()) == 1, tokens)
        return set([token for token, piece in alphabet if piece == _MARK][:128])


def _ends_by_letters(text: str, pieces: list[str]) -> Int[np.ndarray, " tokens"]:
    """Returns where each token ends, for a tokenizer that changes the text. It ignores case, accents and spaces."""
    folded = list(map(_fold, text))
    letters = "".join(folded)
    owners = np.append(np.repeat(np.arange(len(text)), list(map(len, folded))), len(text))  # each letter's character
    wanted = [None if piece in _UNKNOWN else _fold(piece.removeprefix("##") or piece) for piece in pieces]
    stops: list[int] = []
    place = 0
    while len(stops) < len(pieces):
        piece = wanted[len(stops)]
        if piece is not None and letters.startswith(piece, place):
            place += len(piece)
            stops.append(place)
            continue
        # This token is unknown. It shares the text up to the next known tokens with any unknown ones between.
        first = len(stops)
        known = next((i for i in range(first + 1, len(pieces)) if wanted[i]), len(pieces))
        unknown = [i for i in range(first, known) if wanted[i] != ""]
        ahead = itertools.takewhile(lambda each: each is not None, wanted[known : known + _LANDMARK_TOKENS])
        landmark = "".join(filter(None, ahead))
        end = max(place, letters.find(landmark, place + len(unknown))) if landmark else len(letters)
        cuts = _word_ends(text, int(owners[place]), int(owners[end]), len(unknown))
        stop_of = dict(zip(unknown, np.searchsorted(owners, cuts).tolist(), strict=False))
        if landmark:
            stop_of[unknown[-1]] = end
        for token in range(first, known):
            place = max(place, stop_of.get(token, place))
            stops.append(place)
    # A token ends where the next letter begins, less the white space before that.
    is_solid = np.array([True, *(not character.isspace() for character in text)])
    return np.maximum.accumulate(np.arange(len(text) + 1) * is_solid)[owners[stops]]


def _word_ends(text: str, start: int, stop: int, count: int) -> list[int]:
    """Returns where words end in this stretch of the text, by the coarsest rule that gives `count` of them."""
    for pattern in _WORDS:
        ends = [word.end() for word in pattern.finditer(text, start, stop)]
        if len(ends) >= count:
            break
    return ends


@functools.lru_cache(maxsize=2**16)
def _fold(text: str) -> str:
    """Drops case, accents, white space and control characters."""
    parts = unicodedata.normalize("NFKD", text).casefold()
    kept = (part for part in parts if not unicodedata.category(part).startswith(("C", "Z", "Mn")))
    return "".join(kept).replace(_MARK, "")
