"""Measures the reconstruction and sparsity of several dictionaries, all on the same held-out tokens."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis import Codes, Dictionary
from bsf_jax.analysis.measures.quality import DISTORTION, Tally, duplicate_share
from bsf_jax.data.held_out import sample_chunks
from bsf_jax.data.sources import Source
from bsf_jax.encoding.device import fastest_device
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import Request, model_of, open_unseen, shared_mask
from bsf_jax.evaluation.sample import read_sample
from bsf_jax.formats.normalization import Normalization

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Entry:
    """One entry of the table: a dictionary, with its own codes or with those codes refitted by least squares."""

    name: str
    dictionary: Dictionary
    encoder: MeshEncoder
    is_refitted: bool

    def final_codes(self, x: Float[np.ndarray, "N d"], codes: Codes) -> Codes:
        return self.dictionary.refit(x, codes) if self.is_refitted else codes

    def reconstruct(self, x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N d"]:
        return self.dictionary.decode(self.final_codes(x, self.encoder(x)))

    def heading(self) -> dict[str, Any]:
        num_blocks, size, _ = self.dictionary.frames.shape
        return {
            "name": self.name,
            "kind": self.dictionary.kind,
            "refitted": self.is_refitted,
            "blocks": num_blocks,
            "block_size": size,
        }


def evaluate(
    dictionaries: Mapping[str, Dictionary],
    request: Request = Request(),  # noqa: B008
    tokens: int = 2**17,
    splice_tokens: int = 2**13,
    refit: bool = False,
    distortion: float = DISTORTION,
    batch_size: int = 1024,
) -> dict[str, Any]:
    """Measures dictionaries on tokens that none of them was trained on. Returns what `bsf eval --json` prints.

    Args:
        dictionaries: The dictionaries, by their paths.
        request: The activations to use. By default, those of the first dictionary's own run.
        tokens: The most tokens to use.
        splice_tokens: How many of those tokens to use for the spliced loss.
        refit: Also measures each dictionary with its codes refitted by least squares.
        distortion: The FVU at which description lengths are given.
        batch_size: How many tokens are encoded at once.
    """
    request = request.for_run_of(next(iter(dictionaries)))
    split, unchecked = open_unseen(dictionaries, request, tokens)
    source = split.source
    chunks = sample_chunks(split, tokens)
    lengths = np.diff(source.chunk_edges)[chunks]
    mask = shared_mask(list(dictionaries.values()), split)
    model = _model_to_splice(source, request) if splice_tokens else None

    entries = []
    for name, dictionary in dictionaries.items():
        entries.append(_Entry(name, dictionary, MeshEncoder(dictionary, batch_size), is_refitted=False))
        if refit:
            entries.append(dataclasses.replace(entries[-1], is_refitted=True))
    tallies = _tally(entries, source, chunks, mask)
    duplicates = {name: duplicate_share(dictionary, fastest_device()) for name, dictionary in dictionaries.items()}
    table = [
        entry.heading() | tally.metrics(distortion) | {"duplicates": duplicates[entry.name]}
        for entry, tally in zip(entries, tallies, strict=True)
    ]
    result = {
        "tokens": int(lengths.sum()),
        "masked": 1 - tallies[0].tokens / int(lengths.sum()),
        "distortion": distortion,
        "held_out": not unchecked,
        "training_data_unknown": unchecked,
    }

    if model and (text := source.text):
        from bsf_jax.evaluation.splice import spliced_losses

        count = np.searchsorted(lengths.cumsum(), splice_tokens) + 1
        token_ids = text.read(chunks[:count], "token_ids")
        reconstructions = [entry.reconstruct for entry in entries]
        losses = spliced_losses(model, text.site, token_ids, lengths[:count], mask, reconstructions)
        table = [row | loss for row, loss in zip(table, losses, strict=True)]
        result["spliced_tokens"] = len(token_ids)
    return result | {"dictionaries": table}


def _tally(
    entries: Sequence[_Entry], source: Source, chunks: Int[np.ndarray, " n"], mask: Normalization
) -> list[Tally]:
    """Reads the chunks once, and adds the tokens that pass the mask to a tally for each entry."""
    tallies = [Tally(entry.dictionary) for entry in entries]
    encoders = {entry.name: entry.encoder for entry in entries}
    for x in read_sample(source, chunks, mask, "Evaluating"):
        codes = {name: encoder(x) for name, encoder in encoders.items()}
        for entry, tally in zip(entries, tallies, strict=True):
            final_codes = entry.final_codes(x, codes[entry.name])
            tally.add(x, entry.dictionary.decode(final_codes), final_codes)
    return tallies


def _model_to_splice(source: Source, request: Request) -> Any:
    """Returns the language model behind the activations, or None if there is no loss to measure."""
    if source.text:
        model = source.model or model_of(source.site, request)
        if model.predicts:
            return model
    _log.info("The spliced loss is left out. It needs a store or text, from a model that predicts the next token.")
    return None
