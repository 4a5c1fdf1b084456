"""Scores how well a few units of each dictionary predict the labels of some files."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bsf_jax.analysis import Dictionary, LabelledTokens
from bsf_jax.analysis.probing.comparison import sparse_probe_scores
from bsf_jax.errors import BsfError
from bsf_jax.lm import LanguageModel
from bsf_jax.probing.examples import Reading, default_reading, encode_examples, what_is_read
from bsf_jax.readers.labels import Labelled


def score_sparse_probes(
    dictionaries: Mapping[str, Dictionary],
    model: LanguageModel,
    tasks: Mapping[str, Labelled],
    reading: Reading | None,
    units: int,
    seed: int,
) -> dict[str, dict[str, Any]]:
    """Returns the held-out scores of each dictionary on each task, at equal units and at equal dimensions.

    The language model reads each task once.
    """
    first, *others = dictionaries.values()
    block_size = max(dictionary.frames.shape[1] for dictionary in dictionaries.values())
    results: dict[str, dict[str, Any]] = {name: {} for name in dictionaries}
    for task, labelled in tasks.items():
        task_reading = reading or default_reading(labelled)
        try:
            examples = encode_examples(first, model, labelled, task_reading, others)
            for name, codes in zip(dictionaries, [examples.data.codes, *examples.other_codes], strict=True):
                data = dataclasses.replace(examples.data, dictionary=dictionaries[name], codes=codes)
                scores = _score(data, units, block_size, seed)
                results[name][task] = scores | {"examples": what_is_read(labelled, task_reading)}
        except BsfError as error:
            raise BsfError(f"In the labels of {task}: {error}") from None
    return results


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
