"""Writes a dictionary's codes for some activations. Each host takes a share of the shards."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary
from bsf_jax.analysis.geometry import nearest_blocks
from bsf_jax.data.sources import Source, Split, whole
from bsf_jax.devices import hosts
from bsf_jax.encoding import device
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import shared_mask
from bsf_jax.formats import documents, files, paths
from bsf_jax.formats.codes import DICTIONARY, HEADER, NEIGHBOURS, OUTPUTS, CodesFolder, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.normalization import MASKED, Normalization
from bsf_jax.formats.shards import VOCABULARY
from bsf_jax.jobs.shares import claim_outputs, finish_on_all_hosts, work_through

_SHARD_TOKENS = 2**15
_SAVED_NEIGHBOURS = 10


def write_codes(
    dictionary: Dictionary, split: Split, out: paths.PathLike, tokens: int | None = None, run: str | None = None
) -> CodesFolder:
    """Encodes activations into a folder of codes. Shards that the folder already has are kept, so it resumes.

    Args:
        dictionary: The dictionary to apply.
        split: The activations. They are encoded from the first.
        out: The folder to write to.
        tokens: About how many tokens to encode. By default, all.
        run: The dictionary's workdir, where a report finds its training curves.
    """
    folder = paths.to_path(out)
    earlier = hosts.on_first(lambda: CodesFolder(folder).header if (folder / HEADER).exists() else {})
    # Version 0.1 kept the source's document ids, and its codes resume likewise.
    is_first_release = bool(earlier) and not earlier.get("renumbered")
    if (resumed := split.source.resuming(earlier.get("data", {}))) is not split.source:
        split = whole(resumed)
    source = split.source
    source.report_omissions()

    cuts = _shard_cuts(split, tokens or split.tokens)
    shard_edges = source.chunk_edges[cuts]
    left_out.report(source.chunk_edges[-1] - shard_edges[-1], "token", "beyond the number to encode")
    identity = {
        "dictionary": dictionary.digest,
        "tokens": int(shard_edges[-1]),
        "shards": len(cuts) - 1,
        "data": {key: value for key, value in source.identity.items() if value is not None},
    }
    copied = _documents_to_copy(source, shard_edges[-1], is_first_release)

    with claim_outputs([folder], HEADER, OUTPUTS, lambda: _check_same(folder, identity)) as (lease,):
        hosts.on_first(lambda: _check_same(folder, identity))  # again, since another job may have begun meanwhile
        header = identity | {"run": run, "renumbered": not is_first_release}
        unwritten = hosts.on_first(lambda: _prepare(folder, header, dictionary, source, copied))
        codes = CodesFolder(folder)
        encoder = MeshEncoder(dictionary)
        mask = shared_mask([dictionary], split)
        masked: list[int] = []

        def write(shard: int) -> None:
            packed = _encode_chunks(encoder, mask, source, np.arange(cuts[shard], cuts[shard + 1]), copied)
            lease.check_held()
            codes.write(shard, packed)
            masked.append(int((~packed.kept).sum()))

        def write_share() -> bool:
            return work_through(write, unwritten, np.diff(shard_edges), [lease], "Encoding")

        finish_on_all_hosts(write_share, f"Encoding into {folder}")
        left_out.report(sum(hosts.gather(lambda: sum(masked))), "token", MASKED)
        if device.has_accelerator():  # a report on a laptop then need not search for them
            hosts.on_first(lambda: _save_neighbours(folder, dictionary))
    return codes


def _shard_cuts(split: Split, tokens: int) -> Int[np.ndarray, " shards+1"]:
    """Returns the chunk at which each shard begins, and then the chunk at which the last one ends."""
    chunk_edges = split.source.chunk_edges
    stop = min(len(split.chunks), int(np.searchsorted(chunk_edges, tokens)))
    starts = np.searchsorted(chunk_edges, np.arange(0, chunk_edges[stop], _SHARD_TOKENS))
    return np.unique([*starts, stop])


def _documents_to_copy(source: Source, tokens: int, keeps_ids: bool) -> Int[np.ndarray, " documents"]:
    """Returns the sorted ids of the documents of the first `tokens` tokens. A document's place here is its new id."""
    if not source.text:
        return np.empty(0, int)
    layout = source.text.layout
    if keeps_ids:
        return np.arange(layout.document_ids.max() + 1)
    return np.sort(layout.document_ids[: np.searchsorted(layout.document_edges, tokens)])


def _check_same(folder: Path, identity: dict[str, Any]) -> None:
    """Refuses a folder that holds the codes of another dictionary, or of other data."""
    if (folder / HEADER).exists():
        header = CodesFolder(folder).header
        before = {key: header.get(key) for key in identity}
        files.refuse_changes(before, identity, f"{folder} holds other codes. Choose a new folder.")


def _prepare(
    folder: Path, header: dict[str, Any], dictionary: Dictionary, source: Source, copied: Int[np.ndarray, " documents"]
) -> list[int]:
    """Writes everything but the shards, and returns the shards that are still to be written."""
    text = source.text
    store_path = paths.absolute(source.store.folder) if source.store else None
    codes = CodesFolder.create(folder, header | {"has_text": text is not None, "store": store_path})
    unwritten = codes.unwritten_shards()
    entries = header["tokens"] * (dictionary.k or 0) * len(unwritten) // header["shards"]
    bytes_per_entry = 4 * (1 + dictionary.frames.shape[1])
    paths.check_space(folder, entries * bytes_per_entry, "Encoding")
    # These are written every time, since they may be damaged, and the documents' fields may have been corrected.
    write_dictionary(folder / DICTIONARY, dictionary)
    if text is not None:
        documents.write_documents(folder, text.packed_documents(copied))
        files.write_json(folder / VOCABULARY, text.vocabulary())
    return unwritten


def _encode_chunks(
    encoder: MeshEncoder,
    mask: Normalization,
    source: Source,
    chunks: Int[np.ndarray, " n"],
    copied: Int[np.ndarray, " documents"],
) -> PackedCodes:
    """Returns the codes of consecutive chunks, with each row's token, document and position."""
    x = source.read(chunks)
    with np.errstate(over="ignore"):
        kept = mask.keeps(x.astype(np.float32))
    codes = encoder(x[kept])
    if not source.text:
        return PackedCodes.pack(codes, kept)
    layout = source.text.layout
    rows = source.chunk_edges[chunks[0]] + np.arange(len(x))
    token_ids = source.text.read(chunks, "token_ids")
    document_ids = np.searchsorted(copied, layout.documents_at(rows))
    return PackedCodes.pack(codes, kept, token_ids, document_ids, layout.positions_at(rows))


def _save_neighbours(folder: Path, dictionary: Dictionary) -> None:
    if not (folder / NEIGHBOURS).exists():
        found = nearest_blocks(dictionary, _SAVED_NEIGHBOURS, np.flatnonzero(dictionary.sizes), device.fastest_device())
        files.write_tensors(folder / NEIGHBOURS, found._asdict())
