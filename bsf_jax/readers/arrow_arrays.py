"""Activations in an Arrow table: SAELens's cache, a column of vectors or of sequences, or a column a dimension."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.readers import columnar
from bsf_jax.readers.scratch import Scratch

_RECORDS_THAT_SHOW_BOS = 64


class _LazyArray:
    """An array of which only the records that are asked for are read."""

    def __init__(self, count: int, read: Callable[[slice], np.ndarray]):
        first = read(slice(0, 1))
        self.shape = count, *first.shape[1:]
        self.dtype = first.dtype
        self._read = read

    def __getitem__(self, records: slice) -> np.ndarray:
        return self._read(records)


def open_columns(path: Path, scratch: Scratch) -> dict[str, _LazyArray]:
    """Returns the table's columns of lists by name."""
    if columnar.is_feather(path):  # which is compressed by default
        source = pyarrow.py_buffer(scratch.unpacked(path, "", lambda file: _write_stream(path, file)))
    else:
        source = pyarrow.py_buffer(np.memmap(path, np.uint8, "r"))
    try:
        table = pyarrow.ipc.open_stream(source).read_all()
    except (OSError, pyarrow.ArrowException) as error:  # the bytes are mapped, so no read can have failed
        raise BsfError(f"{path} is truncated or damaged: {cause_of(error)}") from None
    if not len(table):
        raise BsfError(f"{path} has no rows.")
    if all(map(pyarrow.types.is_floating, table.schema.types)):
        return {"activations": _dimensions(table)}
    columns = {name: _lists(table[name], f"{path}, column {name!r}") for name in table.column_names}
    return {
        name: _with_bos_zeroed(column, columns.get("token_ids")) if len(column.shape) == 3 else column
        for name, column in columns.items()
    }


def _write_stream(path: Path, file: IO[bytes]) -> None:
    batches = columnar.read_batches(path)
    first = next(batches, None)
    if first is None:
        raise BsfError(f"{path} has no rows.")
    with pyarrow.ipc.new_stream(file, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _dimensions(table: Any) -> _LazyArray:
    """Joins a column of floats for each dimension, as pandas saves a matrix."""
    return _LazyArray(len(table), lambda records: np.stack([each.to_numpy() for each in table[records].columns], 1))


def _lists(column: Any, where: str) -> _LazyArray:
    """Reads nested lists of equal lengths as an array."""
    lengths_by_depth: dict[int, int] = {}

    def read(records: slice) -> np.ndarray:
        nested = column[records].combine_chunks()
        if isinstance(nested, pyarrow.FixedShapeTensorArray):
            return nested.to_numpy_ndarray()
        nested = getattr(nested, "storage", nested)
        shape = [len(nested)]
        while hasattr(nested, "value_lengths") and len(nested):
            lengths = nested.value_lengths().to_numpy(zero_copy_only=False)
            if nested.null_count or (lengths != lengths_by_depth.setdefault(len(shape), lengths[0])).any():
                raise BsfError(f"{where} has lists of different lengths, or nulls. Pad them with rows of zeros.")
            shape.append(int(lengths[0]))
            nested = nested.flatten()
        return nested.to_numpy(zero_copy_only=False).reshape(shape)

    return _LazyArray(len(column), read)


def _with_bos_zeroed(activations: _LazyArray, token_ids: _LazyArray | None) -> _LazyArray:
    """Reads sequences as an SAELens cache. Position 0, and BOS wherever it stands, come as zeros, to be masked."""
    openers = np.empty(0)
    if token_ids and token_ids.shape == activations.shape[:2] and activations.shape[0] > 1:
        openers = np.unique(token_ids[:_RECORDS_THAT_SHOW_BOS][:, 0])

    def read(records: slice) -> np.ndarray:
        sequences = activations[records].copy()
        sequences[:, 0] = 0
        if token_ids and len(openers) == 1:
            sequences[token_ids[records] == openers[0]] = 0
        return sequences

    return _LazyArray(activations.shape[0], read)
