"""Data sets that Hugging Face `datasets` streams. Users name them as `dataset:NAME` or `dataset:NAME:SUBSET:SPLIT`."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

from bsf_jax import downloads
from bsf_jax.errors import BsfError, cause_of

DATASET = "dataset:"


def count_shards(name: str) -> int:
    """Returns the number of parts, such as files, that can be read without those before them."""
    with _reading(name):
        return _open(name).num_shards


def read_rows(name: str, shards: range | None = None) -> Iterator[dict[str, Any]]:
    """Streams the records of a data set, or of some of its shards."""
    with _reading(name):
        dataset = _open(name)
        if shards is None:
            yield from dataset
        for shard in shards or ():
            yield from dataset.shard(dataset.num_shards, shard)


@functools.lru_cache(maxsize=1)  # listing a large data set's files takes long, and each of its stretches needs them
def _open(name: str) -> Any:
    import datasets

    path, subset, split, *_ = [*name.removeprefix(DATASET).split(":"), "", ""]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each use over the network, even of local files
    return datasets.load_dataset(path, subset or None, split=split or "train", streaming=True)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    if not importlib.util.find_spec("datasets"):
        raise BsfError(f"{name} needs the `datasets` package: install bsf-jax with its `datasets` extra.")
    try:
        yield
    except Exception as error:  # each of its readers fails in its own way
        raise downloads.failure_of(error, f"Cannot read {name}: {cause_of(error)}") from error
