"""Writes a dictionary's codes for some activations. Each host takes a share of the shards."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import hosts, left_out
from bsf_jax.analysis import Dictionary
from bsf_jax.data.sources import Source, Split, TextSource, report_omissions, stream_of, whole
from bsf_jax.encoding import neighbours
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import shared_mask
from bsf_jax.errors import Cancelled
from bsf_jax.formats import documents, files, paths, store
from bsf_jax.formats.codes import DICTIONARY, HEADER, NEIGHBOURS, OUTPUTS, CodesFolder, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.normalization import MASKED, Normalization
from bsf_jax.jobs.lease import claim
from bsf_jax.jobs.shares import work_through

_SHARD_TOKENS = 2**15
_SAVED_NEIGHBOURS = 10


def write_codes(
    dictionary: Dictionary, split: Split, out: paths.PathLike, tokens: int | None = None, run: str | None = None
) -> CodesFolder:
    """Writes the shards that `out` lacks. `run` is the dictionary's workdir, where a report finds its curves."""
    folder = paths.to_path(out)
    # The first release drew its samples in another way, and gave documents the ids that they had in the source.
    keeps_ids = hosts.on_first(lambda: (folder / HEADER).exists() and not CodesFolder(folder).header.get("renumbered"))
    if keeps_ids and (stream := stream_of(split.source)):
        split = whole(TextSource(stream.as_first_released()))
    source = split.source
    report_omissions(source)
    stop = min(split.stop, int(np.searchsorted(source.chunk_edges, tokens or split.tokens)))
    cuts = np.searchsorted(source.chunk_edges, np.arange(0, source.chunk_edges[stop], _SHARD_TOKENS))
    cuts = np.unique([*cuts, stop])
    identity = {"dictionary": dictionary.digest, "tokens": int(source.chunk_edges[stop]), "shards": len(cuts) - 1}
    identity |= {"data": source.identity}
    left_out.report(source.chunk_edges[-1] - source.chunk_edges[stop], "token", "beyond the number to encode")
    copied = _documents_to_copy(source, stop, keeps_ids)
    hosts.gather(lambda: _check_same(folder, identity))
    with claim(folder, HEADER, OUTPUTS) as lease:
        about = {"run": run, "renumbered": not keeps_ids}
        left = hosts.on_first(lambda: _prepare(folder, identity, about, dictionary, source, copied))
        codes = CodesFolder(folder)
        encoder = MeshEncoder(dictionary)
        mask = shared_mask([dictionary], split)
        masked: list[int] = []

        def write(shard: int) -> None:
            packed = _encode_chunks(encoder, mask, source, np.arange(cuts[shard], cuts[shard + 1]), copied)
            lease.check_held()
            codes.write(shard, packed)
            masked.append(int((~packed.kept).sum()))

        sizes = np.diff(source.chunk_edges[cuts])
        if not all(hosts.gather(lambda: work_through(write, left, sizes, [lease], "Encoding"))):
            raise Cancelled(f"Encoding into {folder} was cancelled. The same command resumes it.")
        left_out.report(sum(hosts.gather(lambda: sum(masked))), "token", MASKED)
        if neighbours.has_accelerator():  # a report on a laptop then need not search for them
            hosts.on_first(lambda: _save_neighbours(folder, dictionary))
    return codes


def _save_neighbours(folder: Path, dictionary: Dictionary) -> None:
    if not (folder / NEIGHBOURS).exists():
        found = neighbours.nearest_blocks(dictionary, _SAVED_NEIGHBOURS, np.flatnonzero(dictionary.sizes))
        files.write_tensors(folder / NEIGHBOURS, found._asdict())


def _documents_to_copy(source: Source, stop: int, keeps_ids: bool) -> Int[np.ndarray, " documents"]:
    """Returns the rising ids of the documents in the first chunks. In the codes, each one's place here is its id."""
    if not isinstance(source, TextSource):
        return np.empty(0, int)
    layout = source.windows.layout
    ids = layout.document_ids[: np.searchsorted(layout.document_edges, source.chunk_edges[stop])]
    return np.arange(layout.document_ids.max() + 1) if keeps_ids else np.sort(ids)


def _check_same(folder: Path, identity: dict[str, Any]) -> None:
    if (folder / HEADER).exists():
        before = {key: CodesFolder(folder).header.get(key) for key in identity}
        files.refuse_changes(before, identity, f"{folder} holds other codes. Choose a new folder.")


def _prepare(
    folder: Path,
    identity: dict[str, Any],
    about: dict[str, Any],
    dictionary: Dictionary,
    source: Source,
    copied: Int[np.ndarray, " documents"],
) -> list[int]:
    """Writes all but the shards, and returns those that are lacking."""
    _check_same(folder, identity)
    windows = source.windows if isinstance(source, TextSource) else None
    stored = paths.absolute(windows.folder) if isinstance(windows, store.Store) else None
    codes = CodesFolder.create(folder, identity | about | {"has_text": windows is not None, "store": stored})
    left = codes.unwritten_shards()
    entries = identity["tokens"] * (dictionary.k or 0) * len(left) // identity["shards"]
    paths.check_space(folder, 4 * entries * (1 + dictionary.frames.shape[1]), "Encoding")
    # These are written every time, since they may be damaged, and the documents' fields may have been corrected.
    write_dictionary(folder / DICTIONARY, dictionary)
    if windows is not None:
        documents.write_documents(folder, windows.packed_documents(copied))
        files.write_json(folder / store.VOCABULARY, windows.vocabulary())
    return left


def _encode_chunks(
    encoder: MeshEncoder,
    mask: Normalization,
    source: Source,
    chunks: Int[np.ndarray, " n"],
    copied: Int[np.ndarray, " documents"],
) -> PackedCodes:
    x = source.read(chunks)
    ids = [np.full(len(x), -1)] * 3
    if isinstance(source, TextSource):
        rows = source.chunk_edges[chunks[0]] + np.arange(len(x))
        layout = source.windows.layout
        document_ids = np.searchsorted(copied, layout.documents_at(rows))
        ids = [source.windows.read(chunks, "token_ids"), document_ids, layout.positions_at(rows)]
    with np.errstate(over="ignore"):
        kept = mask.keeps(x.astype(np.float32))
    return PackedCodes.pack(encoder(x[kept]), kept, *ids)
