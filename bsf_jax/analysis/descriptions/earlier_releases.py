"""What release 0.1 saved beside the codes, and how far it can still be used."""

import re
from collections.abc import Mapping
from typing import Any


def whole_reply(saved_reply: str, most_tokens: int) -> str:
    """Returns a reply from `answers.jsonl`, or "" if it is near its budget. That release saved cut-off replies too."""
    estimated_tokens = len(re.findall(r"[A-Za-z]{1,8}|\S", saved_reply))
    return saved_reply if estimated_tokens < 0.75 * most_tokens else ""


def overall_scores(descriptions: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overall scores in `descriptions.json`. They must stand, since its rows have no counts to pool."""
    kept = {key: descriptions[key] for key in ("score", "shuffled", "scorer", "unusable") if key in descriptions}
    return {"scored_blocks": None} | kept
