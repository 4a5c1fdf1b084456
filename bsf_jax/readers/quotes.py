"""Finds where a quoted span lies in its answer."""

import re

Place = tuple[int, int]  # the first character, and the one after the last

_GAP = r"(?:\s|\[\d+\])*"  # FActScore's sentences leave out citation marks, and some white space


def find_quote(text: str, quote: str, near: int | None) -> Place | None:
    """Returns the place that starts at `near`, or else the nearest. Whole words are preferred to parts of words.

    It returns None if the quote is not in the text, or if it is there twice and `near` is None.
    """
    if not (words := quote.split()):
        return None
    spelling = r"\s+".join(map(re.escape, words))
    if near is not None and (match := re.compile(rf"\s*({spelling})").match(text, near)):
        return match.span(1)
    for pattern in (rf"(?<!\w){spelling}(?!\w)", spelling):
        if places := [match.span() for match in re.finditer(pattern, text)]:
            if near is None:
                return places[0] if len(places) == 1 else None
            return min(places, key=lambda place: abs(place[0] - near))
    return None


def find_sentence(text: str, sentence: str, after: int) -> Place | None:
    """Returns the sentence's first place from `after` on, or else its first place of all."""
    characters = re.sub(_GAP, "", sentence)
    pattern = re.compile(_GAP.join(map(re.escape, characters)))
    match = pattern.search(text, after) or pattern.search(text)
    return match.span() if match and match[0] else None
