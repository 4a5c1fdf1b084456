"""Activations in an Arrow table: SAELens's cache, a column of vectors or of sequences, or a column a dimension."""

import itertools
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.readers import columnar
from bsf_jax.readers.scratch import Scratch

_RECORDS_THAT_SHOW_BOS = 64


def open_columns(path: Path, scratch: Scratch) -> dict[str, Any]:
    """Returns the table's columns of lists by name. Each has a `shape` and a `dtype`, and its slices are arrays."""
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
        return {"activations": _Dimensions(table)}
    columns = {name: _Column(table[name], f"{path}, column {name!r}") for name in table.column_names}
    return {
        name: _Sequences(column, columns.get("token_ids")) if len(column.shape) == 3 else column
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


class _Column:
    """Nested lists of equal lengths, as an array."""

    def __init__(self, column: Any, where: str):
        self._column = column
        self._where = where
        first = self._read(slice(0, 1))
        self.shape = len(column), *first.shape[1:]
        self.dtype = first.dtype

    def __getitem__(self, records: slice) -> np.ndarray:
        array = self._read(records)
        if array.shape[1:] != self.shape[1:]:
            raise self._uneven()
        return array

    def _read(self, records: slice) -> np.ndarray:
        nested = self._column[records].combine_chunks()
        if isinstance(nested, pyarrow.FixedShapeTensorArray):
            return nested.to_numpy_ndarray()
        nested = getattr(nested, "storage", nested)
        shape = [len(nested)]
        while hasattr(nested, "value_lengths") and len(nested):
            lengths = nested.value_lengths().to_numpy(zero_copy_only=False)
            if nested.null_count or np.ptp(lengths):
                raise self._uneven()
            shape.append(int(lengths[0]))
            nested = nested.flatten()
        return nested.to_numpy(zero_copy_only=False).reshape(shape)

    def _uneven(self) -> BsfError:
        return BsfError(f"{self._where} has lists of different lengths, or nulls. Pad them with rows of zeros.")


class _Sequences:
    """As in SAELens's cache. A sequence's first position, and BOS wherever it stands, come as zeros, to be masked."""

    def __init__(self, activations: _Column, token_ids: _Column | None):
        self._activations = activations
        self._token_ids = token_ids
        self.shape = activations.shape
        self.dtype = activations.dtype
        self._bos = None
        if token_ids and token_ids.shape == self.shape[:2] and self.shape[0] > 1:
            openers = np.unique(token_ids[:_RECORDS_THAT_SHOW_BOS][:, 0])
            self._bos = openers[0] if len(openers) == 1 else None

    def __getitem__(self, records: slice) -> np.ndarray:
        sequences = self._activations[records].copy()
        sequences[:, 0] = 0
        if self._token_ids and self._bos is not None:
            sequences[self._token_ids[records] == self._bos] = 0
        return sequences


class _Dimensions:
    """A column of floats for each dimension, as pandas saves a matrix."""

    def __init__(self, table: Any):
        self._table = table
        self.shape = table.shape
        self.dtype = self[:1].dtype

    def __getitem__(self, records: slice) -> np.ndarray:
        return np.stack([column.to_numpy() for column in self._table[records].columns], axis=1)
