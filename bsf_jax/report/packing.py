"""Packs data into the page. The browser unpacks a part only when it needs it, so a large report opens quickly."""

import base64
import gzip
import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def pack(content: Any) -> str:
    """Returns JSON, compressed and in base 64. No text of the corpus can then end the element that holds it."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def data_url(content: bytes, media_type: str) -> str:
    """Returns a URL that holds a whole file."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def rounded(values: ArrayLike, decimals: int = 0) -> Any:
    """Returns numbers as plain lists, with few digits, which pack well. With no decimals, they are integers."""
    values = np.round(np.asarray(values, np.float64), decimals)
    return (values if decimals else values.astype(int)).tolist()
