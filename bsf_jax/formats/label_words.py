"""The words that labels are written in, and the class that each stands for."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from bsf_jax.errors import BsfError

# A token's class. Where spans overlap, the highest wins.
LEFT_OUT = -1
FILLER = 0  # in no labelled span
NEGATIVE = 1
POSITIVE = 2

_SUPPORTED = {"supported"}
_NOT_SUPPORTED = {"not supported", "insufficient information"}  # as LongFact's authors count them
_YES = _SUPPORTED | {"1", "true", "yes"}
_NO = _NOT_SUPPORTED | {"0", "false", "no"}
NO_LABEL = {"", "n/a", "na", "nan", "null", "unknown"}
_SPELLINGS = {
    "s": "supported",
    "ns": "not supported",
    "unsupported": "not supported",
    "ir": "irrelevant",
}
_MOST_NAMED = 4


@dataclasses.dataclass(frozen=True)
class Classes:
    """The words on each side of a probe. A probe gives the chance of the positive side."""

    positive: list[str]
    negative: list[str]

    def of(self, word: str) -> int:
        """Returns the class of a word."""
        if word in self.positive:
            return POSITIVE
        if word in self.negative:
            return NEGATIVE
        return LEFT_OUT if word in NO_LABEL else FILLER

    @property
    def names(self) -> dict[str, str]:
        """Each side in the labels' own words, for headings."""
        negative = " or ".join(self.negative) if len(self.negative) <= _MOST_NAMED else "any other label"
        return {"positive": " or ".join(self.positive), "negative": negative}


def as_word(label: Any) -> str:
    """Returns one spelling for the many ways to write a label, such as "Not_Supported" and "NS", or 1 and "1.0"."""
    word = "" if label is None else unicodedata.normalize("NFKC", str(label)).strip().lower()
    if re.fullmatch(r"[-+]?\d{1,15}(\.\d*)?(e[-+]?\d+)?", word) and float(word).is_integer():
        return str(int(float(word)))
    word = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", word)
    return _SPELLINGS.get(word, word)


def choose_classes(found: Mapping[str, str], positive: str | None, has_spans: bool) -> Classes:
    """Sorts the words into two sides. `found` gives the place at which each word was first met."""
    words = sorted(word for word in found if word not in NO_LABEL and word != "irrelevant")
    if positive is None:
        if unknown := [word for word in found if word in words and word not in _YES | _NO]:
            raise BsfError(
                f"{found[unknown[0]]}: the label {unknown[0]!r} is not one of {', '.join(sorted(_YES | _NO))}. "
                "For labels of your own, name the one to detect with --positive."
            )
        side = _usual_side(set(words), has_spans)
    else:
        named = as_word(positive)
        side = next((side for side in (_YES, _NO) if named in side), {named})
        if not side & found.keys():
            raise BsfError(f"No label is {positive!r}. The labels are {', '.join(map(repr, words[:20]))}.")
    return Classes(sorted(side & found.keys()), [word for word in words if word not in side])


def _usual_side(words: set[str], has_spans: bool) -> set[str]:
    """Annotations of claims look for what is false. Any other labels look for 1, true or yes."""
    is_about_claims = bool(words & (_SUPPORTED | _NOT_SUPPORTED)) or (has_spans and "false" in words)
    return _NO if is_about_claims or not words & _YES else _YES
