"""One table for several dictionaries, all on the same tokens."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis import Codes, Dictionary
from bsf_jax.analysis.quality import DISTORTION, Tally, duplicate_share
from bsf_jax.data.held_out import sample_chunks
from bsf_jax.data.sources import Source, TextSource
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.neighbours import nearest_blocks
from bsf_jax.encoding.request import Request, model_of, open_unseen, shared_mask
from bsf_jax.formats.store import Store
from bsf_jax.formats.windows import edges_of

_log = logging.getLogger(__name__)
_READ_TOKENS = 2**14


@dataclasses.dataclass
class _Row:
    name: str
    dictionary: Dictionary
    encoder: MeshEncoder
    is_refitted: bool

    def fitted(self, x: Float[np.ndarray, "N d"], codes: Codes) -> Codes:
        return self.dictionary.refit(x, codes) if self.is_refitted else codes

    def reconstruct(self, x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N d"]:
        return self.dictionary.decode(self.fitted(x, self.encoder(x)))


def evaluate(
    dictionaries: Mapping[str, Dictionary],
    request: Request = Request(),  # noqa: B008
    tokens: int = 2**17,
    splice_tokens: int = 2**13,
    refit: bool = False,
    distortion: float = DISTORTION,
    batch_size: int = 1024,
) -> dict[str, Any]:
    """A row for each dictionary, and with `refit` another for its codes refitted by least squares."""
    request = request.for_run_of(next(iter(dictionaries)))
    split, unchecked = open_unseen(dictionaries, request, tokens)
    source, chunks, mask = split.source, sample_chunks(split, tokens), shared_mask([*dictionaries.values()], split)
    model = _model_to_splice(source, request) if splice_tokens else None
    encoders = {name: MeshEncoder(dictionary, batch_size) for name, dictionary in dictionaries.items()}
    rows = [
        _Row(name, dictionaries[name], encoders[name], again)
        for name in encoders
        for again in [False, True][: 1 + refit]
    ]
    tallies, lengths = [Tally(row.dictionary) for row in rows], np.diff(source.chunk_edges)[chunks]
    groups = np.split(chunks, np.flatnonzero(np.diff(edges_of(lengths)[:-1] // _READ_TOKENS)) + 1)
    for group in tqdm(groups, desc="Evaluating", unit="batch", delay=2, leave=False):
        x = source.read(group).astype(np.float32)
        with np.errstate(over="ignore"):
            x = x[mask.keeps(x)]
        codes = {name: encoder(x) for name, encoder in encoders.items()}
        for row, tally in zip(rows, tallies, strict=True):
            tally.add(x, row.fitted(x, codes[row.name]))
    duplicates = functools.cache(functools.partial(duplicate_share, nearest=nearest_blocks))
    table = [
        _about(row) | tally.metrics(distortion) | {"duplicates": duplicates(row.dictionary)}
        for row, tally in zip(rows, tallies, strict=True)
    ]
    result = {
        "tokens": int(lengths.sum()),
        "masked": 1 - tallies[0].tokens / int(lengths.sum()),
        "distortion": distortion,
        "held_out": not unchecked,
        "training_data_unknown": unchecked,
    }
    if model and isinstance(source, TextSource):
        from bsf_jax.evaluation.splice import spliced_losses

        spliced: Int[np.ndarray, " n"] = chunks[: np.searchsorted(lengths.cumsum(), splice_tokens) + 1]
        windows = source.windows.read(spliced, "token_ids"), lengths[: len(spliced)]
        losses = spliced_losses(model, source.windows.contents.site, *windows, mask, [row.reconstruct for row in rows])
        table = [row | loss for row, loss in zip(table, losses, strict=True)]
        result["spliced_tokens"] = len(windows[0])
    return result | {"dictionaries": table}


def _model_to_splice(source: Source, request: Request) -> Any:
    if isinstance(source, TextSource):
        windows = source.windows
        model = model_of(source.site, request) if isinstance(windows, Store) else windows.model
        if model.predicts:
            return model
    _log.info("Nothing is spliced. That needs a store or text, from a model that predicts the next token.")
    return None


def _about(row: _Row) -> dict[str, Any]:
    num_blocks, size, _ = row.dictionary.frames.shape
    return {
        "name": row.name,
        "kind": row.dictionary.kind,
        "refitted": row.is_refitted,
        "blocks": num_blocks,
        "block_size": size,
    }
