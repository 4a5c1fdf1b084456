"""Families of words with a natural order, and where they occur."""

import dataclasses
import functools
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import to_path
from bsf_jax.formats.word_lists import read_members

_log = logging.getLogger(__name__)
FEWEST_MEMBERS, MOST_MEMBERS = 5, 100
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no space after a word, and Korean none before a particle.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
# A character that carries a word on. Python's \w leaves out accents and the Indic vowel signs.
_IN_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])"
_ANY_TEMPLATES = (
    *("It was {}", "The answer is {}", "She wrote down {}", "He chose {}", "They had agreed on {}", "Next comes {}"),
    *("I was thinking of {}", "The label said {}", "We settled for {}", "The last one was {}"),
)
_TIME_TEMPLATES = (
    *("It happened {in} {{}}", "The meeting will be held {in} {{}}", "She was born {in} {{}}", "They left {in} {{}}"),
    *("The report came out {in} {{}}", "He had not been seen since {{}}", "The work went on until {{}}"),
    *("The shop opened {in} {{}}", "We first met {in} {{}}", "It must be finished by {{}}"),
)


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    members: Sequence[Sequence[str]]  # in order; each has one spelling or more
    is_ring: bool = False
    templates: Sequence[str] = _ANY_TEMPLATES
    prompts: Sequence[str] = ("In order: {},", "What comes after {} is", "The word was {}. Again, the word was")

    @property
    def labels(self) -> list[str]:
        return [spellings[0] for spellings in self.members]

    @functools.cached_property
    def member_of(self) -> dict[str, int]:
        return {word: index for index, spellings in enumerate(self.members) for word in spellings}

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches whole words, in the letter case given. The 5 of 5.2 or 1,500 is no whole word."""
        words = "|".join(map(re.escape, sorted(self.member_of, key=len, reverse=True)))
        opens = rf"(?:(?=[{_UNSPACED}])|(?<!{_IN_WORD})(?<!\d[.,:]))"
        closes = rf"(?:(?<=[{_UNSPACED}])|(?!{_IN_WORD}|(?<=\d)[.,:]\d))"
        return re.compile(f"{opens}(?:{words}){closes}")

    def squared_gaps(self, members: Int[np.ndarray, "... m"]) -> Float[np.ndarray, "... pairs"]:
        """Between each pair of members, were they evenly spaced on their ring or line."""
        first, second = np.triu_indices(members.shape[-1], 1)
        steps = members[..., first] - members[..., second]
        return 1 - np.cos(2 * np.pi * steps / len(self.members)) if self.is_ring else 1.0 * steps**2


class Occurrences(NamedTuple):
    rows: Int[np.ndarray, " n"]  # of each word's last token
    members: Int[np.ndarray, " n"]


def _words(text: str) -> list[list[str]]:
    return [word.split("/") for word in text.split()]


def _timed(preposition: str) -> list[str]:
    return [template.format(**{"in": preposition}) for template in _TIME_TEMPLATES]


def _asked(unit: str, preposition: str) -> list[str]:
    echo = f"The party is {preposition} {{}}. Remember, the party is {preposition}"
    return [f"The {unit} after {{}} is", f"The {unit}s are {{}},", "It is open from {} to", echo]


_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
FAMILIES = {
    family.name: family
    for family in (
        Family("months", _words(_MONTHS), True, _timed("in"), _asked("month", "in")),
        Family("weekdays", _words(_WEEKDAYS), True, _timed("on"), _asked("day", "on")),
        Family("numbers", [[str(number)] for number in range(1, 21)]),
        Family("number-words", _words("two three four five six seven eight nine ten eleven twelve")),
        Family(
            "years",
            [[str(decade + year) for year in range(10)] for decade in range(1900, 2020, 10)],
            False,
            _timed("in"),
        ),
        Family("colours", _words("red orange yellow green blue purple/violet pink"), True),
    )
}


def load_family(name: str, is_ring: bool = False) -> Family:
    """Returns one of `FAMILIES`, or reads a file with a member on each line and commas between its spellings."""
    if name.lower() in FAMILIES:
        return FAMILIES[name.lower()]
    if not (path := to_path(name)).is_file():
        raise BsfError(f"The family {name} is neither a file nor one of {', '.join(FAMILIES)}.")
    members = read_members(path)
    if not FEWEST_MEMBERS <= len(members) <= MOST_MEMBERS:
        raise BsfError(f"{path} has {len(members)} members. A family has from {FEWEST_MEMBERS} to {MOST_MEMBERS}.")
    words = [word for spellings in members for word in set(spellings)]
    if repeated := [word for word in words if words.count(word) > 1]:
        raise BsfError(f"{path} gives {repeated[0]!r} to two members.")
    _log.info(f"{path} has {len(members)} members, from {members[0][0]!r} to {members[-1][0]!r}.")
    return Family(path.stem, members, is_ring)


def find_family(encoded: EncodedCorpus, family: Family) -> Occurrences:
    """Finds the family's words that lie inside one window, and are not masked."""
    text, edges = encoded.text
    found = [(*match.span(), family.member_of[match[0]]) for match in family.pattern.finditer(text)]
    starts, stops, members = (np.array([each[i] for each in found], int) for i in range(3))
    firsts, lasts = (np.searchsorted(edges, places, side="right") - 1 for places in (starts, stops - 1))
    is_whole = (encoded.codes.positions[lasts] > lasts - firsts) & encoded.codes.kept[lasts]
    left_out.report(int((~is_whole).sum()), "word", f"of the {family.name}, but masked or cut by a window's end")
    return Occurrences(lasts[is_whole], members[is_whole])
