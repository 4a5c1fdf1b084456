"""Measures the reconstruction and sparsity of several dictionaries, all on the same held-out tokens."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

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


class Scorer:
    """Scores one dictionary's own codes, and if `refit`, also those codes refitted by least squares."""

    def __init__(self, dictionary: Dictionary, refit: bool, batch_size: int):
        self._dictionary = dictionary
        self._encode = MeshEncoder(dictionary, batch_size)
        self.tallies = {is_refitted: Tally(dictionary) for is_refitted in sorted({False, refit})}

    def add(self, x: Float[np.ndarray, "N d"], target: Float[np.ndarray, "N d"] | None = None) -> None:
        """Tallies a batch of raw activations. The target is by default the input."""
        target = x if target is None else target
        for tally, codes in zip(self.tallies.values(), self._codes(x, target), strict=True):
            tally.add(target, codes)

    def predict(self, x: Float[np.ndarray, "N d"], target: Float[np.ndarray, "N d"]) -> Iterator[np.ndarray]:
        """Yields the prediction of the target for each tally."""
        return map(self._dictionary.decode, self._codes(x, target))

    def _codes(self, x: Float[np.ndarray, "N d"], target: Float[np.ndarray, "N d"]) -> list[Codes]:
        codes = self._encode(x)
        return [self._dictionary.refit(target, codes) if is_refitted else codes for is_refitted in self.tallies]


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

    scorers = [Scorer(dictionary, refit, batch_size) for dictionary in dictionaries.values()]
    for x in read_sample(split.source, chunks, mask, "Evaluating"):
        for scorer in scorers:
            scorer.add(x)
    table = []
    for (name, dictionary), scorer in zip(dictionaries.items(), scorers, strict=True):
        blocks, size, _ = dictionary.frames.shape
        about = {"name": name, "kind": dictionary.kind, "blocks": blocks, "block_size": size}
        about["duplicates"] = duplicate_share(dictionary, fastest_device())
        table += [about | {"refitted": key} | tally.metrics(distortion) for key, tally in scorer.tallies.items()]
    result = {
        "tokens": int(lengths.sum()),
        "masked": 1 - scorers[0].tallies[False].tokens / int(lengths.sum()),
        "distortion": distortion,
        "held_out": not unchecked,
        "training_data_unknown": unchecked,
    }

    writes = dictionary.writes  # `open_unseen` has checked that all are of one site
    if text and writes and model and model.predicts:
        count = np.searchsorted(lengths.cumsum(), splice_tokens) + 1
        token_ids = text.read(chunks[:count], "token_ids")
        predictors = [scorer.predict for scorer in scorers]
        losses = spliced_losses(model, text.site, token_ids, lengths[:count], mask, predictors, writes.place)
        table = [row | loss for row, loss in zip(table, losses, strict=True)]
        result["spliced_tokens"] = len(token_ids)
    elif splice_tokens:
        _log.info("The spliced loss is left out. It needs a store or text, from a model that predicts the next token.")
    return result | {"dictionaries": table}
