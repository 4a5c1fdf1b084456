"""Scores how well a few units of each dictionary predict the labels of some files."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bsf_jax.analysis import Dictionary, LabelledTokens
from bsf_jax.analysis.probing.comparison import sparse_probe_scores
from bsf_jax.encoding.texts import encode_rows
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.examples import label_activations
from bsf_jax.formats.labels import Labelled
from bsf_jax.lm import LanguageModel


def score_sparse_probes(
    dictionaries: Mapping[str, Dictionary], model: LanguageModel, tasks: Mapping[str, Labelled], units: int, seed: int
) -> dict[str, dict[str, Any]]:
    """Returns the held-out scores of each dictionary on each task, at equal units and at equal dimensions.

    The language model reads each task once. A probe reads the last token of each labelled span.
    """
    first = next(iter(dictionaries.values()))
    block_size = max(dictionary.frames.shape[1] for dictionary in dictionaries.values())
    results: dict[str, dict[str, Any]] = {name: {} for name in dictionaries}
    for task, labelled in tasks.items():
        try:
            data = label_activations(first, model, labelled, last_only=True)
            for name, dictionary in dictionaries.items():
                results[name][task] = _score(_encoded_by(dictionary, data), units, block_size, seed)
        except BsfError as error:
            raise BsfError(f"In the labels of {task}: {error}") from None
    return results


def _encoded_by(dictionary: Dictionary, data: LabelledTokens) -> LabelledTokens:
    """Returns the same tokens and labels, with this dictionary's codes."""
    if dictionary is data.dictionary:
        return data
    assert data.residuals is not None
    codes = encode_rows(dictionary, data.residuals, data.codes.token_ids, data.codes.document_ids, data.codes.positions)
    return dataclasses.replace(data, dictionary=dictionary, codes=codes)


def _score(data: LabelledTokens, units: int, block_size: int, seed: int) -> dict[str, Any]:
    """Probes with 1 and `units` units, and with as many dimensions as that many blocks of `block_size` have."""
    counts = sorted({1, units})
    units_within = {n * block_size: n * block_size // data.dictionary.frames.shape[1] for n in counts}
    found = sparse_probe_scores(data, sorted({*counts, *units_within.values()}), seed)
    return {
        "metric": found["metric"],
        "by_units": {str(n): found["scores"].get(n) for n in counts},
        "by_dimensions": {str(dimensions): found["scores"].get(n) for dimensions, n in units_within.items()},
        "units": found["units"].get(units),
        "shuffled": found["shuffled"],
    }
