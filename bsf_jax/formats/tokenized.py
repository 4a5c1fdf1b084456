"""Records that hold token ids in place of text, as a tokenizer's output is saved by `datasets`."""

from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax.errors import BsfError

FIELD = "input_ids"


def holds_token_ids(value: Any) -> bool:
    """Whether a field's value is a list of integers."""
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def unpadded_ids(value: Any, record: dict[str, Any], where: str) -> tuple[Int[np.ndarray, " T"], dict[str, Any]]:
    """Returns the ids that the record's `attention_mask` keeps, and its fields that have no value for each token."""
    token_ids = np.asarray(value)
    fields = {
        name: other.tolist() if isinstance(other, np.ndarray) else other
        for name, other in record.items()
        if not (isinstance(other, list | np.ndarray) and len(other) == len(token_ids))
    }
    if record.get("attention_mask") is not None:
        token_ids = token_ids[np.asarray(record["attention_mask"]) != 0]
    if token_ids.dtype.kind not in "iu":
        raise BsfError(f"{where}: token ids must be integers.")
    return token_ids.astype(np.int32), fields
