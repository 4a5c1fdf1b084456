"""Records that hold token ids in place of text, as a tokenizer's output is saved by `datasets`."""

import json
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax.errors import BsfError

FIELD = "input_ids"
MASK = "attention_mask"


def holds_token_ids(name: str, value: Any) -> bool:
    """Whether a field is `input_ids`, or another list of integers."""
    is_integers = isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)
    return is_integers or name.strip().lower() == FIELD


def unpadded_ids(value: Any, record: dict[str, Any], where: str) -> tuple[Int[np.ndarray, " T"], dict[str, Any]]:
    """Returns the ids that the record's `attention_mask` keeps, and those of its fields that are not one a token."""
    token_ids = _integers(value, f"{where}: its token ids")
    fields = {
        name: other
        for name, other in record.items()
        if name not in (MASK, "token_type_ids") and not _is_per_token(other, len(token_ids))
    }
    if record.get(MASK) is not None:
        mask = _integers(record[MASK], f"{where}: its attention_mask")
        if len(mask) != len(token_ids):
            raise BsfError(f"{where} has {len(token_ids)} token ids, and an attention_mask of {len(mask)}.")
        token_ids = token_ids[mask != 0]
    as_int32 = token_ids.astype(np.int32)
    if (as_int32 != token_ids).any():
        raise BsfError(f"{where} has a token id that is too large for any vocabulary.")
    return as_int32, fields


def _integers(value: Any, subject: str) -> Int[np.ndarray, " T"]:
    """From a list, from a batch of one list, or from a list that a CSV file holds as JSON."""
    try:
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
        if array.size == 0 or (array.dtype.kind in "biu" and array.shape in [(array.size,), (1, array.size)]):
            return array.ravel()
    except ValueError:
        pass
    raise BsfError(f"{subject} must be one list of integers, not {value!r:.60}.")


def _is_per_token(value: Any, tokens: int) -> bool:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return isinstance(value, list | np.ndarray) and len(value) == tokens
