"""Decides what a set of labels stands for: two classes, many classes, or a number."""

import collections
import dataclasses
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)

# The label of a span or a token. Where spans overlap, the highest wins.
LEFT_OUT = -1
FILLER = 0  # in no labelled span
NEGATIVE = 1
POSITIVE = 2

Kind = Literal["two_classes", "many_classes", "number"]

NO_LABEL = {"", "#n/a", "<na>", "n/a", "na", "nan", "null", "unknown"}
FEWEST_GROUPS_OF_A_CLASS = 10
MOST_CLASSES = 100

_NOT_SUPPORTED = {"not supported", "insufficient information"}  # as LongFact's authors count them
_ABOUT_CLAIMS = {"supported", *_NOT_SUPPORTED}
_YES = {"supported", "1", "true", "yes"}
_NO = {*_NOT_SUPPORTED, "0", "false", "no"}
_ABBREVIATIONS = {"s": "supported", "ns": "not supported", "unsupported": "not supported", "ir": "irrelevant"}
_MOST_NAMED = 4
_LIKELY_CLASS_IDS = range(-1, 11)

_NUMBER = re.compile(r"[-+]?(\d{1,15}\.?\d*|\.\d+)(e[-+]?\d{1,2})?")
_NOTATIONS = [(",", "."), (" ", "."), (".", ","), (" ", ",")]  # the mark between thousands, and the decimal mark
_LIKE_A_NUMBER = re.compile(r"\W*\d[\d\W]*")  # such as "1 200", "$5", "7%" and "2020/01/31"


@dataclasses.dataclass
class Usage:
    """Where and how one label is used."""

    first: str  # the file and line
    spellings: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    groups: set[str] = dataclasses.field(default_factory=set)

    @property
    def name(self) -> str:
        """The spelling that is used most."""
        return self.spellings.most_common(1)[0][0]


@dataclasses.dataclass(frozen=True)
class Concept:
    """What the labels stand for.

    Attributes:
        kind: Two classes, many classes, or a number.
        labels: The label of each word from `as_word`. Label i stands for `classes[i - 1]`, or for `values[i - 1]`.
        classes: The classes in the user's own words. Of two, the first is negative and the second positive.
        values: A number's distinct values.
    """

    kind: Kind
    labels: Mapping[str, int]
    classes: Sequence[str] = ()
    values: Sequence[float] = ()

    def label_of(self, word: str) -> int:
        """Returns a word's label, or `LEFT_OUT` if the word means "no label" or its class is too rare."""
        return self.labels.get(word, LEFT_OUT)


def as_word(label: Any) -> str:
    """Returns one spelling for the many ways to write a label.

    >>> as_word(" Not_Supported"), as_word("1.0"), as_word(True), as_word("2.50")
    ('not supported', '1', 'true', '2.5')
    """
    if label is None:
        return ""
    word = _normalised(str(label))
    if _NUMBER.fullmatch(word):
        return str(float(word) + 0).removesuffix(".0")  # adding 0 turns -0.0 into 0.0
    word = re.sub(r"(?<=\w)\.$", "", word)  # as when a model wrote the label
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", word)


def _normalised(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().lower().replace("\N{MINUS SIGN}", "-")


def unabbreviated(word: str) -> str:
    """Spells out the short forms that annotators of claims use, such as "ns" for "not supported"."""
    return _ABBREVIATIONS.get(word, word)


def choose_concept(
    found: Mapping[str, Usage], positive: str | None, label_type: str | None, has_spans: bool
) -> Concept:
    """Decides what the labels stand for, or raises a `BsfError` that asks the user to.

    Args:
        found: Each word from `as_word` that occurs as a label.
        positive: The one label to detect, if the user has named it.
        label_type: "classes" or "number", if the user has said which.
        has_spans: Whether labels mark spans inside texts, and not only whole texts.
    """
    if label_type not in (None, "classes", "number"):
        raise BsfError(f"label_type must be 'classes' or 'number', not {label_type!r}.")
    if label_type == "number" and positive is not None:
        raise BsfError("--positive names a class to detect, so it does not go with --label-type number.")
    named = None if positive is None else as_word(positive)
    found = {word: usage for word, usage in found.items() if word not in NO_LABEL or word == named}
    if not found:
        return Concept("two_classes", {})
    if named is not None:
        return _one_against_the_rest(found, named)
    if label_type == "number" or (label_type is None and _is_number(found)):
        return _number(found)
    if _is_about_claims(found) or found.keys() <= _YES | _NO:
        return _true_or_false(found, has_spans)
    return _own_classes(found)


def _is_about_claims(found: Mapping[str, Usage]) -> bool:
    """Says whether the labels judge claims. "S" or "IR" alone does not show that: it may be a size or a country."""
    words = set(map(unabbreviated, found))
    return bool(found.keys() & _ABOUT_CLAIMS) or (bool(words & _ABOUT_CLAIMS) and words <= {"irrelevant", *_YES, *_NO})


def _true_or_false(found: Mapping[str, Usage], has_spans: bool) -> Concept:
    """Detects what is false if the labels judge claims. Otherwise it detects 1, true or yes."""
    for word, usage in found.items():
        if unabbreviated(word) not in {"irrelevant", *_YES, *_NO}:
            raise BsfError(
                f"{usage.first}: the label {usage.name!r} stands among labels such as 'supported', and is not one of "
                f"{', '.join(sorted(_YES | _NO))}. Correct it, or name the label to detect with --positive."
            )
    detects_false = _is_about_claims(found) or (has_spans and "false" in found) or not found.keys() & _YES
    side = _NO if detects_false else _YES
    return _two_classes(found, {word for word in found if unabbreviated(word) in side})


def _one_against_the_rest(found: Mapping[str, Usage], named: str) -> Concept:
    """Detects the named label, and the labels that mean the same, such as "true" and "yes"."""
    positives = found.keys() & {named}
    is_about_claims = _is_about_claims(found)
    for side in (_YES, _NO):
        if is_about_claims and unabbreviated(named) in side:
            positives = {word for word in found if unabbreviated(word) in side}
        elif named in side:
            positives = found.keys() & side
    if not positives:
        raise BsfError(f"No label is {named!r}. The labels are {_listed(found)}.")
    return _two_classes(found, positives)


def _two_classes(found: Mapping[str, Usage], positives: set[str]) -> Concept:
    is_about_claims = _is_about_claims(found)
    labels = {}
    names: dict[int, set[str]] = {NEGATIVE: set(), POSITIVE: set(), FILLER: set()}
    for word, usage in found.items():
        if word in positives:
            labels[word] = POSITIVE
        elif is_about_claims and unabbreviated(word) == "irrelevant":
            labels[word] = FILLER
        else:
            labels[word] = NEGATIVE
        names[labels[word]].add(unabbreviated(word) if is_about_claims else _name(word, usage))
    negative = " or ".join(sorted(names[NEGATIVE])) if len(names[NEGATIVE]) <= _MOST_NAMED else "any other label"
    return Concept("two_classes", labels, [negative, " or ".join(sorted(names[POSITIVE]))])


def _own_classes(found: Mapping[str, Usage]) -> Concept:
    """Makes a class of each word. Of three or more, it leaves out those that are too rare to train and test on."""
    if len(found) > 2:
        common = {word: usage for word, usage in found.items() if len(usage.groups) >= FEWEST_GROUPS_OF_A_CLASS}
        if len(common) < 2:
            raise BsfError(
                f"A class needs {FEWEST_GROUPS_OF_A_CLASS} documents or groups, and {len(common)} of these "
                f"{len(found):,} have that many: {_listed(found)}. Check --label-field and --group-by, or label more."
            )
        if len(common) > MOST_CLASSES:
            raise BsfError(
                f"The labels have {len(common):,} classes, and the limit is {MOST_CLASSES}. "
                "Merge some, or name one with --positive."
            )
        found = common
    for word, usage in found.items():
        if len(usage.spellings) > 1 and not _NUMBER.fullmatch(word):
            _log.info(f"These labels are read as one class: {', '.join(map(repr, usage.spellings))}.")
    if found.keys() <= _YES | _NO:
        return _true_or_false(found, has_spans=False)
    if len(found) <= 2:
        return _two_classes(found, {_likely_positive(found)})
    words = sorted(found, key=float if all(map(_NUMBER.fullmatch, found)) else str)
    labels = {word: i for i, word in enumerate(words, start=1)}
    return Concept("many_classes", labels, [_name(word, found[word]) for word in words])


def _likely_positive(found: Mapping[str, Usage]) -> str:
    """Of two words, returns the larger number, or the word that the other denies, or else the rarer word."""
    if all(map(_NUMBER.fullmatch, found)):
        return max(found, key=float)
    for word in found:
        if word in ("positive", "pos") or found.keys() & {f"not {word}", f"non {word}", f"no {word}", f"non{word}"}:
            return word
    return min(sorted(found), key=lambda word: found[word].spellings.total())


def _is_number(found: Mapping[str, Usage]) -> bool:
    """Says whether most labels are numbers, with three or more values. It refuses those that may be ids of classes."""
    numbers = [word for word in found if _NUMBER.fullmatch(word) or _LIKE_A_NUMBER.fullmatch(word)]
    if len(numbers) <= 2 or len(numbers) <= len(found) / 2:
        return False
    if set(numbers) <= set(map(str, _LIKELY_CLASS_IDS)):
        raise BsfError(
            f"The labels are {', '.join(sorted(numbers, key=int))}. They may be amounts, such as ratings, or the ids "
            "of classes. Say which, with --label-type number or --label-type classes."
        )
    return True


def _number(found: Mapping[str, Usage]) -> Concept:
    values = _read_numbers(found)
    distinct = sorted(set(values.values()))
    if len(distinct) < 2:
        raise BsfError(f"Every label is {distinct[0]:g}, so there is nothing to predict.")
    labels = {value: i for i, value in enumerate(distinct, start=1)}
    return Concept("number", {word: labels[value] for word, value in values.items()}, values=distinct)


def _read_numbers(found: Mapping[str, Usage]) -> dict[str, float]:
    """Reads each word as a number. It accepts 1,200 or 1,5 only if all the labels together have just one reading."""
    not_plain = [word for word in found if not _NUMBER.fullmatch(word)]
    if not not_plain:
        return {word: float(word) for word in found}
    readings: list[dict[str, float]] = []
    for thousands, decimal in _NOTATIONS:
        values = _read_in_notation(found, thousands, decimal)
        if values and values not in readings:
            readings.append(values)
    if len(readings) == 1:
        return readings[0]
    worst = found[min(not_plain, key=lambda word: bool(re.fullmatch(r"[-+\d., ]+", word)))]  # one with a letter, if any
    raise BsfError(
        f"{worst.first}: the label {worst.name!r} is not a plain number. Write it as in 1234.5, or leave it empty. "
        "If the labels are classes, add --label-type classes."
    )


def _read_in_notation(found: Mapping[str, Usage], thousands: str, decimal: str) -> dict[str, float] | None:
    """Returns each word's value, or None if some label is not a number in this notation."""
    whole_part = rf"\d{{1,15}}|[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}}){{1,4}}"
    pattern = re.compile(rf"[-+]?({whole_part})({re.escape(decimal)}\d+)?(e[-+]?\d{{1,2}})?")
    values: dict[str, float] = {}
    for word, usage in found.items():
        for spelling in map(_normalised, usage.spellings):
            if not pattern.fullmatch(spelling):
                return None
            value = float(spelling.replace(thousands, "").replace(decimal, "."))
            if values.setdefault(word, value) != value:
                return None
    return values


def _name(word: str, usage: Usage) -> str:
    """Returns the user's own spelling, except that 1.0 is "1" and TRUE is "true"."""
    return word if word in _YES | _NO or _NUMBER.fullmatch(word) else usage.name


def _listed(found: Mapping[str, Usage]) -> str:
    names = [f"{_name(word, found[word])!r:.40}" for word in sorted(found)]
    return ", ".join(names if len(names) <= 12 else [*names[:12], "and more"])
