"""Measures the reconstruction and sparsity of several dictionaries, all on the same held-out tokens."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis import Codes, Dictionary
from bsf_jax.analysis.measures.quality import DISTORTION, Tally, duplicate_share
from bsf_jax.data.held_out import sample_chunks
from bsf_jax.encoding.device import fastest_device
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import Request, model_of, open_unseen, shared_mask
from bsf_jax.evaluation.sample import read_sample
from bsf_jax.evaluation.splice import spliced_losses

_log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    """One entry of the table: a dictionary, with its own codes or with those codes refitted by least squares."""

    name: str
    dictionary: Dictionary
    encoder: MeshEncoder
    is_refitted: bool

    def codes(self, x: Float[np.ndarray, "N d"]) -> Codes:
        return self.dictionary.refit(x, self.encoder(x)) if self.is_refitted else self.encoder(x)

    def predict(self, x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N d"]:
        return self.dictionary.decode(self.codes(x))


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
    chunks = sample_chunks(split, tokens)
    lengths = np.diff(split.source.chunk_edges)[chunks]
    mask = shared_mask(list(dictionaries.values()), split)
    text = split.source.text
    model = (text.model or model_of(text.site, request)) if text and splice_tokens else None

    choices = [False, True] if refit else [False]
    entries = []
    duplicates = {}
    for name, dictionary in dictionaries.items():
        encoder = MeshEncoder(dictionary, batch_size)
        entries += [_Entry(name, dictionary, encoder, is_refitted) for is_refitted in choices]
        duplicates[name] = duplicate_share(dictionary, fastest_device())
    tallies = [Tally(entry.dictionary) for entry in entries]
    for x in read_sample(split.source, chunks, mask, "Evaluating"):
        for entry, tally in zip(entries, tallies, strict=True):
            codes = entry.codes(x)
            tally.add(x, entry.dictionary.decode(codes), codes)
    table = []
    for (name, dictionary, _, is_refitted), tally in zip(entries, tallies, strict=True):
        blocks, size, _ = dictionary.frames.shape
        heading = {"name": name, "kind": dictionary.kind, "refitted": is_refitted, "blocks": blocks, "block_size": size}
        table.append(heading | tally.metrics(distortion) | {"duplicates": duplicates[name]})
    result = {
        "tokens": int(lengths.sum()),
        "masked": 1 - tallies[0].tokens / int(lengths.sum()),
        "distortion": distortion,
        "held_out": not unchecked,
        "training_data_unknown": unchecked,
    }

    writes = entries[0].dictionary.writes  # `open_unseen` has checked that all are of one site
    if text and writes and model and model.predicts:
        count = np.searchsorted(lengths.cumsum(), splice_tokens) + 1
        token_ids = text.read(chunks[:count], "token_ids")
        predictors = [entry.predict for entry in entries]
        losses = spliced_losses(model, text.site, token_ids, lengths[:count], mask, predictors, writes.place)
        table = [row | loss for row, loss in zip(table, losses, strict=True)]
        result["spliced_tokens"] = len(token_ids)
    elif splice_tokens:
        _log.info("The spliced loss is left out. It needs a store or text, from a model that predicts the next token.")
    return result | {"dictionaries": table}
