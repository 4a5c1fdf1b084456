"""Rows of Parquet and Arrow files. An Arrow file may be a stream, as `datasets` saves it, or Feather."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.readers.opening import compression_of, open_raw, suffix_of

_FEATHER_MAGIC = b"ARROW1"
_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20


def read_rows(
    path: Path, integers_as_arrays: bool = False, row_groups: range | None = None
) -> Iterator[dict[str, Any]]:
    """Yields each row as a dict. Lists of integers, such as token ids, come much faster as NumPy arrays."""
    for batch in read_batches(path, row_groups):
        for start in range(0, len(batch), _BATCH_ROWS):
            columns = [_values(column, integers_as_arrays) for column in batch.slice(start, _BATCH_ROWS).columns]
            yield from (dict(zip(batch.column_names, row, strict=True)) for row in zip(*columns, strict=True))


def read_batches(path: Path, row_groups: range | None = None) -> Iterator[Any]:
    """Yields a file's record batches, one in memory at a time. Of a Parquet file, `row_groups` chooses some."""
    with _opened(path) as file:
        if suffix_of(path) == ".parquet":
            # By default, it would hold all that it has read of the file.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            yield from table.iter_batches(_BATCH_ROWS, row_groups, use_threads=False)
        elif is_feather(path):
            feather = pyarrow.ipc.open_file(file)
            yield from map(feather.get_batch, range(feather.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def row_group_sizes(path: Path) -> list[int]:
    """Returns the uncompressed bytes in each row group of a Parquet file."""
    with _opened(path) as file:
        about = pyarrow.parquet.read_metadata(file)
    return [about.row_group(group).total_byte_size for group in range(about.num_row_groups)]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with open_raw(path) as file:
            yield file
    except pyarrow.ArrowException as error:
        if compression_of(path):
            raise BsfError(f"{path} must be decompressed first: its format has a compression of its own.") from None
        raise BsfError(f"{path} is truncated or damaged: {cause_of(error)}") from None


def is_feather(path: Path) -> bool:
    """Says whether a file is Feather, and not an Arrow stream. Both use the suffix `.arrow`."""
    with path.open("rb") as file:
        return file.read(len(_FEATHER_MAGIC)) == _FEATHER_MAGIC


def _values(column: Any, integers_as_arrays: bool) -> list[Any]:
    if integers_as_arrays and _is_list_of_integers(column.type):
        return list(column.to_numpy(zero_copy_only=False))
    values = column.to_pylist(maps_as_pydicts="strict")
    if "arrow.json" in str(column.type):
        return [_with_json_decoded(value, column.type) for value in values]
    return values


def _is_list_of_integers(kind: Any) -> bool:
    is_list = isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)
    return is_list and pyarrow.types.is_integer(kind.value_type)


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """Parses the parts that have Arrow's JSON type, in which `datasets` saves mixed values such as messages."""
    if isinstance(value, str) and isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and isinstance(kind, pyarrow.StructType):
        return {name: _with_json_decoded(item, kind.field(name).type) for name, item in value.items()}
    return value
