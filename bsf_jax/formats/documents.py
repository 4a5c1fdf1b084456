"""The text that lies beside a store's rows or a folder's codes: a line of JSON for each document.

Each line is compressed alone. The file is ordinary gzip, and with its index any document can be read without the rest.
"""

import concurrent.futures
import dataclasses
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bsf_jax.errors import Damaged
from bsf_jax.formats import files, paths, tensor_header
from bsf_jax.formats.earlier_releases import lines_without_index
from bsf_jax.formats.windows import edges_of

DOCUMENTS = "documents.jsonl.gz"
INDEX = "documents.index.safetensors"
_REQUESTS_AT_ONCE = 16
_DOCUMENTS_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class Document:
    """One text for the model to read, and where it came from."""

    text: str
    origin: str  # file name and line
    fields: dict[str, Any]  # the rest of its record
    is_chat: bool = False  # a template wrote the text
    # Only for data that is already tokenized, whose text is "".
    token_ids: Int[np.ndarray, " T"] | None = dataclasses.field(default=None, compare=False)
    has_mask: bool = False  # its padding is already taken out


class StoredDocument(NamedTuple):
    """A document as it is read back."""

    document: Document
    # How many characters of the text each token spells. It is None if the tokenizer did not say.
    token_lengths: Int[np.ndarray, " tokens"] | None


def pack(document: Document, token_lengths: Int[np.ndarray, " tokens"] | None = None) -> bytes:
    """Returns a document's line, compressed."""
    line = {name: getattr(document, name) for name in ("text", "origin", "fields", "is_chat")}
    if token_lengths is not None:
        line["token_lengths"] = token_lengths.tolist()
    return _compress((json.dumps(line, default=str, separators=(",", ":")) + "\n").encode())


def unpack(packed: bytes) -> StoredDocument:
    """Undoes `pack`."""
    return _parse(gzip.decompress(packed))


def write_documents(folder: Path, packed: Iterable[bytes], stamp: str = "") -> None:
    """Writes documents in the order of their ids. `stamp` names the state of the files that they came from."""
    (folder / INDEX).unlink(missing_ok=True)  # so that a kill cannot leave it beside other text
    with files.replacing(folder / DOCUMENTS) as partial, partial.open("wb") as file:
        sizes = np.fromiter(map(file.write, packed), np.int64)
    files.write_tensors(folder / INDEX, {"edges": edges_of(sizes), "stamp": np.frombuffer(stamp.encode(), np.uint8)})


def read_stamp(folder: Path) -> str:
    """Returns the stamp that the documents were written with, or "" if they have none or are not whole."""
    if not (tensor_header.is_whole(folder / INDEX) and (folder / DOCUMENTS).exists()):
        return ""
    index = files.read_tensors(folder / INDEX, "edges", "stamp")
    end = int(index["edges"][-1])
    is_whole = len(paths.read_range(folder / DOCUMENTS, end - 1, end + 1)) == 1
    return index["stamp"].tobytes().decode() if is_whole else ""


def read_all(folder: Path) -> Iterator[StoredDocument]:
    """Yields every document, in the order of their ids."""
    return map(_parse, _lines(folder))


def read_packed(folder: Path, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
    """Yields some documents, as `pack` gives them. `ids` must rise."""
    if not (folder / INDEX).exists():
        yield from map(_compress, lines_without_index(_lines(folder), ids))
        return
    edges = files.read_tensors(folder / INDEX, "edges")["edges"]

    def read(document: int) -> bytes:
        start, stop = edges[document : document + 2].tolist()
        packed = paths.read_range(folder / DOCUMENTS, start, stop)
        if len(packed) < stop - start:
            raise _damaged(folder)
        return packed

    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE if paths.is_remote(folder) else 1) as readers:
        for first in range(0, len(ids), _DOCUMENTS_AT_ONCE):
            yield from readers.map(read, ids[first : first + _DOCUMENTS_AT_ONCE])


def _compress(line: bytes) -> bytes:
    return gzip.compress(line, compresslevel=1, mtime=0)


def _lines(folder: Path) -> Iterator[bytes]:
    try:
        with (folder / DOCUMENTS).open("rb") as raw, gzip.open(raw) as lines:
            yield from lines
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise _damaged(folder) from None


def _parse(line: bytes) -> StoredDocument:
    record = json.loads(line)
    lengths = record.pop("token_lengths", None)
    return StoredDocument(Document(**record), None if lengths is None else np.array(lengths, np.int32))


def _damaged(folder: Path) -> Damaged:
    return Damaged(f"{folder / DOCUMENTS} is truncated or damaged. Run the command that wrote it again.")
