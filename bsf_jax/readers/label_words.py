"""Decides what a set of labels stands for: two classes, many classes, or a number. Where that is unclear, it asks."""

import collections
import dataclasses
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed

_log = logging.getLogger(__name__)

# The label of a span or a token. Where spans overlap, the highest wins.
LEFT_OUT = -1
FILLER = 0  # in no labelled span
NEGATIVE = 1
POSITIVE = 2

LabelKind = Literal["two_classes", "many_classes", "number"]

NO_LABEL = {"", "#n/a", "<na>", "n/a", "n.a", "na", "nan", "null", "unknown"}
_PERHAPS_NO_LABEL = {"none", "missing", "-", "?"}  # beside other words, each may also be a class
_FEWEST_GROUPS_OF_A_CLASS = 10
RARE_CLASS = f"its class is in fewer than {_FEWEST_GROUPS_OF_A_CLASS} documents or groups"
_MOST_CLASSES = 100

_NOT_SUPPORTED = {"not supported", "insufficient information"}  # as LongFact's authors count them
_ABOUT_CLAIMS = {"supported", *_NOT_SUPPORTED}
_YES = {"supported", "1", "true", "yes", "t", "y"}
_NO = {*_NOT_SUPPORTED, "0", "false", "no", "f", "n"}
_VERDICTS = {"irrelevant", *_YES, *_NO}
_ABBREVIATIONS = {"s": "supported", "ns": "not supported", "unsupported": "not supported", "ir": "irrelevant"}
_USUAL_PAIRS = [("negative", "positive"), ("neg", "pos"), ("-1", "1")]
_MOST_NAMED = 4

_AMOUNTS = ("age", "amount", "count", "length", "population", "price", "size", "year")  # usual names of fields
_LIKE_A_NUMBER = re.compile(r"\W*\d[\d\W]*(e[-+]?\d+)?")  # such as "1 200", "$5", "7%" and "2020/01/31"
_INTEGER = re.compile(r"-?\d+")
# What a spreadsheet calls a row that sums up the others.
SUMMARY = re.compile(r"((grand |sub[ -]?)?totals?|sum|average|avg|mean|median|count|min(imum)?|max(imum)?):?", re.I)


@dataclasses.dataclass
class Usage:
    """Where and how one label is used."""

    first: str  # the file and line
    field: str
    spellings: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    groups: set[str] = dataclasses.field(default_factory=set)

    @property
    def written(self) -> Any:
        """The spelling that is used most. It is not a string if the file has types, as JSON and Parquet do."""
        return self.spellings.most_common(1)[0][0]


@dataclasses.dataclass(frozen=True)
class Meaning:
    """What the user has said about the labels.

    Attributes:
        positive: One label to tell from all others.
        label_type: "classes" or "number".
        decimal_mark: "." or ",", for numbers such as 1.200.
        no_label: The words that stand for a missing label, in place of the usual ones.
        names_its_positive: Whether the result depends on which of two classes is positive. An AUROC does not.
    """

    positive: str | None = None
    label_type: str | None = None
    decimal_mark: str | None = None
    no_label: Sequence[str] | None = None
    names_its_positive: bool = True

    def __post_init__(self) -> None:
        if self.is_number and (self.positive is not None or self.label_type == "classes"):
            raise BsfError("--label-type number or --decimal-mark does not go with --positive or --label-type classes.")

    @property
    def is_number(self) -> bool:
        """Whether the user has said that the labels are a number."""
        return self.label_type == "number" or self.decimal_mark is not None


@dataclasses.dataclass(frozen=True)
class Concept:
    """What the labels stand for.

    Attributes:
        kind: Two classes, many classes, or a number.
        labels: The label of each word from `as_word`. Label i stands for `classes[i - 1]`, or for `values[i - 1]`.
            A word that stands for a missing label has none, and nor has a class that is too rare.
        classes: The classes in the user's own words. Of two, the first is negative and the second positive.
        values: A number's distinct values.
    """

    kind: LabelKind
    labels: Mapping[str, int]
    classes: Sequence[str] = ()
    values: Sequence[float] = ()


def as_word(label: Any) -> str:
    """Returns one spelling for the many ways to write a label. Labels that may differ, as versions do, stay apart.

    >>> as_word(" Not_Supported"), as_word("1.0"), as_word(True), as_word("3.10"), as_word("45.000")
    ('not supported', '1', 'true', '3.10', '45.000')
    """
    if label is None or label != label:  # NaN is not equal to itself
        return ""
    word = _normalised(str(label))
    if re.fullmatch(r"[-+]?\d(\.\d+)?e[-+]\d\d", word):  # as NumPy and spreadsheets save numbers
        word = str(float(word))
    if whole := re.fullmatch(r"\+?(-?\d+)(\.(?!000$)0*)?", word):
        return whole[1]
    word = re.sub(r"(?<=\w)\.$", "", word)  # as when a model wrote the label
    return word if _LIKE_A_NUMBER.fullmatch(word) else re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", word)


def as_number(label: Any, decimal_mark: str) -> float | None:
    """Returns a label's value, or None if it is not a number with this decimal mark.

    >>> as_number("1.200", "."), as_number("1.200", ","), as_number("1 200,5", ","), as_number("1,5", ".")
    (1.2, 1200.0, 1200.5, None)
    """
    if not isinstance(label, str):
        return as_number(str(label), ".")
    between_thousands = "[ ,]" if decimal_mark == "." else "[ .]"
    whole_part = rf"\d{{0,15}}|[1-9]\d{{0,2}}({between_thousands}\d{{3}}){{1,4}}"
    pattern = rf"[-+]?(?=\W?\d)({whole_part})({re.escape(decimal_mark)}\d*)?(e[-+]?\d{{1,2}})?"
    if not re.fullmatch(pattern, _normalised(label)):
        return None
    return float(re.sub(between_thousands, "", _normalised(label)).replace(decimal_mark, "."))


def _normalised(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().lower().replace("\N{MINUS SIGN}", "-")


def unabbreviated(word: str) -> str:
    """Spells out the short forms that annotators of claims use, such as "ns" for "not supported"."""
    return _ABBREVIATIONS.get(word, word)


def missing_words(found: Mapping[str, Usage], meaning: Meaning) -> set[str]:
    """Returns the words that stand for a missing label. It asks about one that may also be a class."""
    if meaning.no_label is not None:
        return {"", *map(as_word, meaning.no_label)}
    named = set() if meaning.positive is None else {as_word(meaning.positive)}
    others = {word: usage for word, usage in found.items() if word not in NO_LABEL | _PERHAPS_NO_LABEL}
    if len(others) > 1 and (_is_yes_or_no(others) or all(map(_LIKE_A_NUMBER.fullmatch, others))):
        return (NO_LABEL | _PERHAPS_NO_LABEL) - named
    for word, usage in found.items():
        if len(others) > 1 and word in _PERHAPS_NO_LABEL - named:
            raise BsfError(
                f"{usage.first}: the label {usage.written!r} may be a class, or stand for a missing label. "
                f"If it is missing, add --no-label '{word}'. If every label is a class, add --no-label ''."
            )
    return NO_LABEL - named


def choose_concept(found: Mapping[str, Usage], meaning: Meaning, has_spans: bool) -> Concept:
    """Decides what the labels stand for, or raises a `BsfError` that asks the user to.

    Args:
        found: Each word from `as_word` that occurs as a label, without those that stand for a missing one.
        meaning: What the user has said about them.
        has_spans: Whether labels mark spans inside texts, and not only whole texts.
    """
    if meaning.positive is not None:
        return _one_against_the_rest(found, as_word(meaning.positive))
    numbers = [word for word in found if _LIKE_A_NUMBER.fullmatch(word)]
    may_be_number = meaning.label_type is None and len(found) > 2 and len(numbers) > len(found) / 2
    if meaning.is_number or may_be_number:
        return _number(found, meaning)
    if meaning.label_type is None and _is_about_claims(found) and not _is_yes_or_no(found):
        odd = next(usage for word, usage in found.items() if unabbreviated(word) not in _VERDICTS)
        raise BsfError(
            f"{odd.first}: the label {odd.written!r:.60} stands among labels such as 'supported'. Correct it, or "
            "name the label to detect with --positive, or add --label-type classes."
        )
    if len(found) > 2 and not _is_yes_or_no(found):
        found = _common_classes(found)
    if _is_yes_or_no(found):
        detects_no = _is_about_claims(found) or (has_spans and "false" in found) or not found.keys() & _YES
        return _two_classes(found, _on_side(found, _NO if detects_no else _YES))
    if len(found) <= 2:
        return _two_classes(found, {_usual_positive(found, meaning)})
    for usage in found.values():
        if len(usage.spellings) > 1:
            _log.info(f"These labels are read as one class: {listed(usage.spellings)}.")
    words = sorted(found, key=_natural_order)
    labels = {word: i for i, word in enumerate(words, start=1)}
    return Concept("many_classes", labels, [_name(word, found[word]) for word in words])


def _natural_order(word: str) -> str:
    """Pads a word's digits, so that 3.9 sorts before 3.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), word)


def _is_about_claims(found: Mapping[str, Usage]) -> bool:
    """Says whether the labels judge claims. "S" or "IR" alone does not show that: it may be a size or a country."""
    if found.keys() & _ABOUT_CLAIMS:
        return True
    return bool(found.keys() & {"ns", "unsupported"}) and set(map(unabbreviated, found)) <= _VERDICTS


def _is_yes_or_no(found: Mapping[str, Usage]) -> bool:
    """Says whether every label is a way to write yes or no, or judges a claim."""
    if _is_about_claims(found):
        return set(map(unabbreviated, found)) <= _VERDICTS
    return found.keys() <= _YES | _NO


def _on_side(found: Mapping[str, Usage], side: set[str]) -> set[str]:
    return {word for word in found if unabbreviated(word) in side}


def _one_against_the_rest(found: Mapping[str, Usage], named: str) -> Concept:
    """Detects the named label. Among ways to write yes and no, it also detects those that mean the same."""
    positives = found.keys() & {named}
    for side in (_YES, _NO):
        if unabbreviated(named) in side and (_is_yes_or_no(found) or _is_about_claims(found)):
            positives = _on_side(found, side)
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


def _common_classes(found: Mapping[str, Usage]) -> Mapping[str, Usage]:
    """Leaves out the classes that are too rare to train and test on."""
    common = {word: usage for word, usage in found.items() if len(usage.groups) >= _FEWEST_GROUPS_OF_A_CLASS}
    if len(common) < 2:
        raise BsfError(
            f"A class needs {_FEWEST_GROUPS_OF_A_CLASS} documents or groups, and {len(common)} of these "
            f"{len(found):,} have that many: {_listed(found)}. Check --label-field and --group-by, or label more."
        )
    if len(common) > _MOST_CLASSES:
        raise BsfError(
            f"The labels have {len(common):,} classes, and the limit is {_MOST_CLASSES}. "
            "Merge some, or name one with --positive."
        )
    return common


def _usual_positive(found: Mapping[str, Usage], meaning: Meaning) -> str:
    """Returns the positive one of two words, if it does not take a guess."""
    for negative, positive in _USUAL_PAIRS:
        if found.keys() == {negative, positive}:
            return positive
    if len(found) == 2 and meaning.names_its_positive:
        raise BsfError(f"The labels are {_listed(found)}. Name the one to detect with --positive.")
    return max(found)


def _number(found: Mapping[str, Usage], meaning: Meaning) -> Concept:
    """Reads the labels as amounts, if the user or the name of their field says that they are. 1.2 may be a class."""
    values = _read_numbers(found, meaning.decimal_mark)
    is_amount = all(re.split(r"[\W_]+", usage.field.strip().lower())[-1] in _AMOUNTS for usage in found.values())
    if not (meaning.is_number or is_amount):
        raise BsfError(
            f"The labels are {_listed(found)}. They may be amounts, such as ratings, or the names of classes, such as "
            "ids or versions. Say which, with --label-type number or --label-type classes."
        )
    distinct = sorted(set(values.values()))
    if len(distinct) < 2:
        raise BsfError(f"Every label is {distinct[0]:g}, so there is nothing to predict.")
    labels = {value: i for i, value in enumerate(distinct, start=1)}
    return Concept("number", {word: labels[value] for word, value in values.items()}, values=distinct)


def _read_numbers(found: Mapping[str, Usage], decimal_mark: str | None) -> dict[str, float]:
    """Reads each word as a number. Without a decimal mark, all the labels together must have just one reading."""
    readings = []
    for mark in decimal_mark or ".,":
        values = {word: as_number(usage.written, mark) for word, usage in found.items()}
        readings.append({word: value for word, value in values.items() if value is not None})
    best = max(readings, key=len)
    for word, usage in found.items():
        if word not in best:
            raise BsfError(
                f"{usage.first}: the label {usage.written!r:.60} is not a plain number. Write it as in 1234.5, "
                "or name it with --no-label. If the labels are classes, add --label-type classes."
            )
        if any(len(other) == len(found) and other[word] != best[word] for other in readings):
            raise BsfError(
                f"{usage.first}: the label {usage.written!r} may be {readings[0][word]:g} or {readings[1][word]:g}. "
                "Say which, with --decimal-mark . or --decimal-mark ,"
            )
    return best


def _name(word: str, usage: Usage) -> str:
    """Returns the user's own spelling, except that 1.0 is "1" and TRUE is "true"."""
    return word if word in ("true", "false", "yes", "no") or _INTEGER.fullmatch(word) else str(usage.written)


def _listed(found: Mapping[str, Usage]) -> str:
    return listed([_name(word, found[word]) for word in sorted(found, key=_natural_order)])
