"""Writes a dictionary's codes for some activations. Each host takes a share of the shards."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import hosts
from bsf_jax.analysis import Dictionary
from bsf_jax.data.sources import Source, Split, TextSource
from bsf_jax.errors import Cancelled
from bsf_jax.evaluation.encoder import MeshEncoder
from bsf_jax.evaluation.inputs import shared_mask
from bsf_jax.formats import files, paths, store
from bsf_jax.formats.codes import DICTIONARY, HEADER, OUTPUTS, CodesFolder, SparseCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.normalization import Normalization
from bsf_jax.jobs.lease import claim
from bsf_jax.jobs.shares import work_through

_SHARD_TOKENS = 2**15


def encode(
    dictionary: Dictionary, split: Split, out: paths.PathLike, tokens: int | None = None, run: str | None = None
) -> CodesFolder:
    """Writes the shards that `out` lacks. `run` is the dictionary's workdir, where a report finds its curves."""
    folder, source = paths.to_path(out), split.source
    stop = min(split.stop, int(np.searchsorted(source.chunk_edges, tokens or split.tokens)))
    cuts = np.searchsorted(source.chunk_edges, np.arange(0, source.chunk_edges[stop], _SHARD_TOKENS))
    cuts = np.unique([*cuts, stop])
    identity = {"dictionary": dictionary.digest, "tokens": int(source.chunk_edges[stop]), "shards": len(cuts) - 1}
    identity |= {"data": source.identity}
    hosts.gather(lambda: _check_same(folder, identity))
    with claim(folder, HEADER, OUTPUTS) as lease:
        left = hosts.on_first(lambda: _prepare(folder, identity, dictionary, source, run))
        codes = CodesFolder(folder)
        encoder = MeshEncoder(dictionary)
        mask = shared_mask([dictionary], split)

        def write(shard: int) -> None:
            packed = _encode_chunks(encoder, mask, source, np.arange(cuts[shard], cuts[shard + 1]))
            lease.check_held()
            codes.write(shard, packed)

        sizes = np.diff(source.chunk_edges[cuts])
        if not all(hosts.gather(lambda: work_through(write, left, sizes, [lease], "Encoding"))):
            raise Cancelled(f"Encoding into {folder} was cancelled. The same command resumes it.")
    return codes


def _check_same(folder: Path, identity: dict[str, Any]) -> None:
    if (folder / HEADER).exists():
        before = {key: CodesFolder(folder).header.get(key) for key in identity}
        files.refuse_changes(before, identity, f"{folder} holds other codes. Choose a new folder.")


def _prepare(
    folder: Path, identity: dict[str, Any], dictionary: Dictionary, source: Source, run: str | None
) -> list[int]:
    _check_same(folder, identity)
    windows = source.windows if isinstance(source, TextSource) else None
    stored = paths.absolute(windows.folder) if isinstance(windows, store.Store) else None
    codes = CodesFolder.create(folder, identity | {"has_text": windows is not None, "store": stored, "run": run})
    if left := codes.unwritten_shards():  # a folder with every shard has the rest too
        entries = identity["tokens"] * (dictionary.k or 0) * len(left) // identity["shards"]
        paths.check_space(folder, 4 * entries * (1 + dictionary.frames.shape[1]), "Encoding")
        write_dictionary(folder / DICTIONARY, dictionary)
        if windows is not None:
            documents = itertools.islice(windows.documents(), windows.layout.document_ids.max() + 1)
            store.write_texts(folder, documents, windows.vocabulary())
    return left


def _encode_chunks(
    encoder: MeshEncoder, mask: Normalization, source: Source, chunks: Int[np.ndarray, " n"]
) -> SparseCodes:
    x = source.read(chunks)
    ids = [np.full(len(x), -1)] * 3
    if isinstance(source, TextSource):
        rows, layout = source.chunk_edges[chunks[0]] + np.arange(len(x)), source.windows.layout
        ids = [source.windows.read(chunks, "token_ids"), layout.documents_at(rows), layout.positions_at(rows)]
    with np.errstate(over="ignore"):
        kept = mask.keeps(x.astype(np.float32))
    return SparseCodes.pack(encoder(x[kept]), kept, *ids)
