"""Families of words with a natural order, and the places where they occur in a text."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.windows import ranges
from bsf_jax.readers.word_lists import read_members

_log = logging.getLogger(__name__)
FEWEST_MEMBERS = 5
MOST_MEMBERS = 100
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no space after a word, and Korean none before a particle.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
# A character that continues a word. Python's \w leaves out accents and the Indic vowel signs.
_IN_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])"
_WORD_START = rf"(?:(?=[{_UNSPACED}])|(?<!{_IN_WORD})(?<!\d[.,:]))"
_WORD_END = rf"(?:(?<=[{_UNSPACED}])|(?!{_IN_WORD}|(?<=\d)[.,:]\d))"
_GENERAL_TEMPLATES = (
    "It was {}",
    "The answer is {}",
    "She wrote down {}",
    "He chose {}",
    "They had agreed on {}",
    "Next comes {}",
    "I was thinking of {}",
    "The label said {}",
    "We settled for {}",
    "The last one was {}",
)


class Unmeasurable(BsfError):
    """The text or the dictionary has too little of a family."""


@dataclasses.dataclass(frozen=True)
class Family:
    """Words that have a natural order.

    Attributes:
        name: What tables and figures call it.
        members: The members in order. Each is a list of one spelling or more.
        is_ring: Whether the last member leads back to the first, as December does.
        templates: Sentences with {} for a member. They can stand in for a corpus.
        prompts: Prompts with {} for a member, after which a model should name a member. Steering is scored on them.
        captions: What a figure calls each member, where its first spelling would mislead, such as "1920s".
    """

    name: str
    members: Sequence[Sequence[str]]
    is_ring: bool = False
    templates: Sequence[str] = _GENERAL_TEMPLATES
    prompts: Sequence[str] = ("In order: {},", "What comes after {} is", "The word was {}. Again, the word was")
    captions: Sequence[str] = ()

    @property
    def labels(self) -> list[str]:
        """Each member's first spelling."""
        return [spellings[0] for spellings in self.members]

    @functools.cached_property
    def member_of(self) -> dict[str, int]:
        """Maps each spelling to its member's place in the family."""
        return {word: index for index, spellings in enumerate(self.members) for word in spellings}

    def matches_in(self, text: str) -> Iterator[re.Match[str]]:
        """Finds the spellings as whole words, in the letter case given. The 5 of 5.2 or 1,500 is not a whole word."""
        longest_first = "|".join(map(re.escape, sorted(self.member_of, key=len, reverse=True)))
        whole_word = re.compile(f"{_WORD_START}(?:{longest_first}){_WORD_END}")
        spellings = re.compile(longest_first)  # far quicker to search for, so `whole_word` is tried only at these
        position = 0
        while start := spellings.search(text, position):
            match = whole_word.match(text, start.start())
            if match:
                yield match
            position = match.end() if match else start.start() + 1

    def squared_gaps(self, members: Int[np.ndarray, "... m"]) -> Float[np.ndarray, "... pairs"]:
        """Returns the squared distance, up to a factor, between each pair of members on an even ring or line."""
        first, second = np.triu_indices(members.shape[-1], 1)
        steps = (members[..., first] - members[..., second]).astype(float)
        if self.is_ring:
            return 1 - np.cos(2 * np.pi * steps / len(self.members))
        return steps**2


class Occurrences(NamedTuple):
    """Where a family's words occur: the row of each word's last token, and its member's place in the family."""

    rows: Int[np.ndarray, " n"]
    members: Int[np.ndarray, " n"]

    def subset(self, is_kept: Bool[np.ndarray, " n"]) -> "Occurrences":
        """Returns the occurrences for which `is_kept` is true."""
        return Occurrences(self.rows[is_kept], self.members[is_kept])

    def sample(self, most: int, rng: np.random.Generator) -> "Occurrences":
        """Returns a random sample, with at most this many occurrences of each member."""
        is_kept = np.zeros(len(self.rows), bool)
        for member in np.unique(self.members):
            is_kept[rng.permutation(np.flatnonzero(self.members == member))[:most]] = True
        return self.subset(is_kept)


class SplitFamily(NamedTuple):
    """A family's occurrences, split in two by document."""

    found: Occurrences
    members: Int[np.ndarray, " m"]  # those that occur often enough in both halves
    in_first: Bool[np.ndarray, " n"]  # for each occurrence


def _members(text: str) -> list[list[str]]:
    return [word.split("/") for word in text.split()]


def _time_templates(preposition: str) -> list[str]:
    return [
        f"It happened {preposition} {{}}",
        f"The meeting will be held {preposition} {{}}",
        f"She was born {preposition} {{}}",
        f"They left {preposition} {{}}",
        f"The report came out {preposition} {{}}",
        "He had not been seen since {}",
        "The work went on until {}",
        f"The shop opened {preposition} {{}}",
        f"We first met {preposition} {{}}",
        "It must be finished by {}",
    ]


def _time_prompts(unit: str, preposition: str) -> list[str]:
    return [
        f"The {unit} after {{}} is",
        f"The {unit}s are {{}},",
        "It is open from {} to",
        f"The party is {preposition} {{}}. Remember, the party is {preposition}",
    ]


_MONTHS = _members("January February March April May June July August September October November December")
_WEEKDAYS = _members("Monday Tuesday Wednesday Thursday Friday Saturday Sunday")
_DECADES = [[str(year) for year in range(decade, decade + 10)] for decade in range(1900, 2020, 10)]
FAMILIES = {
    family.name: family
    for family in (
        Family("months", _MONTHS, is_ring=True, templates=_time_templates("in"), prompts=_time_prompts("month", "in")),
        Family(
            "weekdays", _WEEKDAYS, is_ring=True, templates=_time_templates("on"), prompts=_time_prompts("day", "on")
        ),
        Family("numbers", [[str(number)] for number in range(1, 21)]),
        Family("number-words", _members("two three four five six seven eight nine ten eleven twelve")),
        Family("years", _DECADES, templates=_time_templates("in"), captions=[f"{years[0]}s" for years in _DECADES]),
        Family("colours", _members("red orange yellow green blue purple/violet pink"), is_ring=True),
    )
}


def load_family(name: PathLike, is_ring: bool = False) -> Family:
    """Returns one of `FAMILIES`, or reads a family from a file.

    Args:
        name: The name of a built-in family, or a file with a member on each line and commas between its spellings.
        is_ring: Whether the file's last member leads back to its first.

    >>> load_family("weekdays").labels[:3]
    ['Monday', 'Tuesday', 'Wednesday']
    """
    if isinstance(name, str) and name.lower() in FAMILIES:
        return FAMILIES[name.lower()]
    path = to_path(name)
    if not path.is_file():
        raise BsfError(f"The family {name} is neither a file nor one of {', '.join(FAMILIES)}.")
    members = read_members(path)
    if not FEWEST_MEMBERS <= len(members) <= MOST_MEMBERS:
        raise BsfError(f"{path} has {len(members)} members. A family has from {FEWEST_MEMBERS} to {MOST_MEMBERS}.")
    owners = collections.Counter(word for spellings in members for word in set(spellings))
    if repeated := [word for word, count in owners.items() if count > 1]:
        raise BsfError(f"{path} gives {repeated[0]!r} to two members.")
    _log.info(f"{path} has {len(members)} members, from {members[0][0]!r} to {members[-1][0]!r}.")
    return Family(path.stem, members, is_ring)


def find_family(encoded: EncodedCorpus, family: Family) -> Occurrences:
    """Finds the family's words. It leaves out those that are masked, or that the end of a window cuts in two."""
    text, token_starts = encoded.text
    matches = list(family.matches_in(text))
    members = np.array([family.member_of[match[0]] for match in matches], int)
    first_rows = np.searchsorted(token_starts, [match.start() for match in matches], side="right") - 1
    last_rows = np.searchsorted(token_starts, [match.end() - 1 for match in matches], side="right") - 1
    is_in_one_window = encoded.codes.positions[last_rows] > last_rows - first_rows
    is_usable = is_in_one_window & encoded.codes.kept[last_rows]
    left_out.report(
        int((~is_usable).sum()), "occurrence", f"a word of the {family.name} was masked, or split between windows"
    )
    return Occurrences(last_rows, members).subset(is_usable)


def split_family(encoded: EncodedCorpus, family: Family, seed: int = 0) -> SplitFamily:
    """Finds the family's words, splits them by document, and keeps the members that occur twice in each half."""
    if not isinstance(encoded, EncodedCorpus):
        raise BsfError(f"`encoded` must come from load_codes, and it is {encoded!r:.60}.")
    if not isinstance(family, Family):
        raise BsfError(f"`family` must be a Family, such as FAMILIES['months'], and it is {family!r:.60}.")
    found = find_family(encoded, family)
    in_first = encoded.in_first_half(seed)[found.rows]
    first_counts = np.bincount(found.members[in_first], minlength=len(family.members))
    second_counts = np.bincount(found.members[~in_first], minlength=len(family.members))
    members = np.flatnonzero(np.minimum(first_counts, second_counts) >= 2)
    if len(members) < FEWEST_MEMBERS:
        raise Unmeasurable(
            f"Only {len(members)} of the {family.name} occur twice in each half of the documents, "
            f"and {FEWEST_MEMBERS} must. Encode more text, or run `bsf manifolds --templates`."
        )
    if rare := [label for member, label in enumerate(family.labels) if member not in members]:
        cause = f"too rare in this text to measure with the other {family.name}"
        left_out.report(len(rare), "member", cause, repr(rare[0]))
    is_used = np.isin(found.members, members)
    return SplitFamily(found.subset(is_used), members, in_first[is_used])


def firing_counts(encoded: EncodedCorpus, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, " G"]:
    """Counts the rows, among those given, on which each block fires."""
    codes = encoded.codes
    return np.bincount(codes.blocks[ranges(codes.edges[rows], codes.edges[rows + 1])], minlength=encoded.num_blocks)


def firing_rates(encoded: EncodedCorpus, found: Occurrences) -> Float[np.ndarray, "m G"]:
    """Returns the share of each member's occurrences on which each block fires."""
    rows_by_member = (found.rows[found.members == member] for member in np.unique(found.members))
    return np.stack([firing_counts(encoded, rows) / len(rows) for rows in rows_by_member])
