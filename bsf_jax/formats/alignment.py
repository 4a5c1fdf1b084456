"""Finds tokens in their text, where the tokenizer gave no offsets or a file does not hold them.

A token's own text may lack its space, its capital and its accents, or be a name such as [UNK] for unknown text.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from bsf_jax.formats.earlier_releases import MARK, ends_by_bytes

# WordPiece takes each Chinese character and each mark of punctuation for a word.
_CHINESE = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_WORDS = re.compile(r"\S+"), re.compile(rf"[^\W{_CHINESE}]+|\S")
_UNKNOWN = ("<unk>", "[UNK]")
_LANDMARK_TOKENS = 3  # how many known tokens are searched for, to find where unknown ones end


def find_token_lengths(text: str, token_ids: list[int], vocabulary: Sequence[str]) -> Int[np.ndarray, " tokens"]:
    """Returns how many characters of the text each token spells. The tokens may cover only its start."""
    pieces = [vocabulary[token] for token in token_ids]
    if text.startswith("".join(pieces)):
        return np.array(list(map(len, pieces)), np.int32)
    ends = ends_by_bytes(text, token_ids, vocabulary)
    return np.diff(_ends_by_letters(text, pieces) if ends is None else ends, prepend=0)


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
    return "".join(kept).replace(MARK, "")
