"""Lists names from a user's file in a message. A file may have thousands, and each may be very long."""

import reprlib
from collections.abc import Collection

_MOST_ITEMS = 12
_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def listed(items: Collection[object]) -> str:
    """Returns the first few items, each quoted and cut short, and says how many more there are.

    >>> listed(["text", "label"])
    "'text', 'label'"
    >>> listed(range(5000))
    '0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 4,988 more'
    """
    shown = ", ".join(map(_SHORT.repr, list(items)[:_MOST_ITEMS]))
    if len(items) > _MOST_ITEMS:
        return f"{shown} and {len(items) - _MOST_ITEMS:,} more"
    return shown or "none"
