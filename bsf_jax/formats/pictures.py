"""Small pictures of encoded images, which are kept with their codes so that a report needs no other file."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bsf_jax.formats import files
from bsf_jax.formats.windows import edges_of

Pictures = Callable[[int], bytes]  # from a document's id to the content of its JPEG file


def patch_grid(vocabulary: Sequence[str]) -> tuple[int, int] | None:
    """Returns the rows and columns of patches, if the vocabulary is that of images, which names each patch's place.

    >>> patch_grid(["(0,0)", "(0,1)", "(0,2)", "(1,0)", "(1,1)", "(1,2)"])
    (2, 3)
    """
    last = re.fullmatch(r"\((\d+),(\d+)\)", vocabulary[-1]) if vocabulary and vocabulary[0] == "(0,0)" else None
    return (int(last[1]) + 1, int(last[2]) + 1) if last else None


def write_pictures(path: Path, jpegs: Sequence[bytes]) -> None:
    """Writes a JPEG file for each document, end to end."""
    edges = edges_of(np.array([len(jpeg) for jpeg in jpegs]))
    files.write_tensors(path, {"jpegs": np.frombuffer(b"".join(jpegs), np.uint8), "edges": edges})


def open_pictures(path: Path) -> Pictures:
    """Returns a reader of what `write_pictures` wrote. The file is read when the first picture is asked for."""
    tensors = functools.cache(lambda: files.read_tensors(path, "jpegs", "edges"))

    def read(document: int) -> bytes:
        start, stop = tensors()["edges"][document : document + 2]
        return tensors()["jpegs"][start:stop].tobytes()

    return read
