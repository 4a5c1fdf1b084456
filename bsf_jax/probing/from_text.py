"""Fits probes on labelled texts, and scores new texts with them."""

import collections
import dataclasses
import logging
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, Probe, compare_probes
from bsf_jax.analysis.probing.features import SparseUnits
from bsf_jax.analysis.probing.pooling import pool, rows_of
from bsf_jax.analysis.probing.results import named_blocks
from bsf_jax.errors import BsfError
from bsf_jax.lm import LanguageModel
from bsf_jax.probing.answers import align, encode_answers
from bsf_jax.probing.examples import NOT_RENDERED, Examples, Reading, default_reading, encode_examples, what_is_read
from bsf_jax.readers.label_words import POSITIVE, Concept
from bsf_jax.readers.labels import Answer, Labelled

_log = logging.getLogger(__name__)
_SHOWN_ANSWERS = 8
_SHOWN_PASSAGES = 5
_TOKENS_BEFORE = 14  # that a passage shows
_TOP_TOKENS = 8
_STRONGEST_FIRINGS = 200  # top tokens are counted among these


def fit_probes(
    dictionary: Dictionary,
    model: LanguageModel,
    labelled: Labelled,
    sae: Dictionary | None = None,
    units: int = 4,
    reading: Reading | None = None,
    seed: int = 0,
) -> Probe:
    """Compares probes for the labels, and returns the main one, which holds the comparison.

    Args:
        dictionary: The dictionary whose blocks the probes read.
        model: Its language model.
        labelled: What `read_labels` returns.
        sae: An SAE of the same activations, whose latents get a probe too.
        units: How many blocks or latents a sparse probe may read.
        reading: What a span gives as examples. The default is that of `default_reading`.
        seed: Decides which groups are held out.
    """
    concept = labelled.concept
    reading = reading or default_reading(labelled)
    _log.info(f"{len(labelled.answers):,} labelled texts. {_what_is_probed(concept)}")
    _log.info(f"The probes read {what_is_read(labelled, reading)}. --each-token, --last-token and --pool choose that.")
    examples = encode_examples(dictionary, model, labelled, reading, [sae] if sae else [])
    data = dataclasses.replace(examples.data, sae=(sae, examples.other_codes[0]) if sae else None)

    paths = [each.answer.origin.rpartition(":")[0] for each in examples.answers]
    files, file_of_answer = np.unique(paths, return_inverse=True)
    by_file = {str(file): file_of_answer[data.codes.document_ids] == i for i, file in enumerate(files)}
    result = compare_probes(data, units, seed, by_file if len(files) > 1 else None)
    result |= {
        "label": labelled.field,
        "last_token": reading == "last_token",
        "pooled": reading == "pooled",
        "whole_windows": examples.whole_windows,
        "labels": {
            "files": list(by_file),
            "answers": len(examples.answers),
            "groups": len(np.unique(data.groups)),
            "has_spans": labelled.has_spans,
        },
    }
    probe = Probe(dictionary, result)
    test_answers = np.unique(data.codes.document_ids[data.in_test(seed)])
    passages = _what_blocks_fire_on(probe, examples, test_answers)
    if concept.kind == "two_classes":
        passages["answers"] = _sample_answers(probe, examples, test_answers, seed)
    return Probe(dictionary, result | passages)


def score_answer(probe: Probe, model: LanguageModel, answer: Answer) -> dict[str, Any]:
    """Returns an answer's tokens, and the probe's scores for each under the name of each of its tasks.

    `blocks_fire` says where any of the probe's blocks is active.
    A pooled probe's scores for the whole answer are under `whole_text`.
    """
    aligned = align(model.repository, answer)
    if not aligned.answer_tokens:
        raise BsfError(f"{answer.origin} has no token to score: it is {NOT_RENDERED}.")
    (encoded,) = encode_answers(probe.dictionary, model, [aligned], probe.comparison.get("whole_windows", False))
    codes = dataclasses.replace(encoded.codes, kept=probe.keeps(encoded.residuals))
    left_out.report(int((~codes.kept).sum()), "token", "this probe was fitted without tokens of an outlying norm")
    token_of_entry = np.repeat(np.arange(len(codes.counts)), codes.counts)
    is_read = np.isin(np.arange(len(codes.counts)), token_of_entry[np.isin(codes.blocks, probe.blocks)])
    result: dict[str, Any] = {"tokens": encoded.tokens, "blocks_fire": is_read.tolist()}
    for task in probe.tasks:
        result[task] = _plain(probe.score_codes(codes, task))
    if probe.is_pooled and codes.kept.any():
        pooled = pool(codes, [np.flatnonzero(codes.kept)])
        result["whole_text"] = {task: _plain(probe.score_codes(pooled, task))[0] for task in probe.tasks}
    return result


def _what_is_probed(concept: Concept) -> str:
    if concept.kind == "two_classes":
        return f"The probes detect {concept.classes[1]!r}. Name another label with --positive."
    if concept.kind == "many_classes":
        return f"The probes tell {len(concept.classes)} classes apart. To detect only one, name it with --positive."
    values = concept.values
    return f"The labels are read as a number, with {len(values):,} values from {values[0]:g} to {values[-1]:g}."


def _sample_answers(
    probe: Probe, examples: Examples, test_answers: Int[np.ndarray, " n"], seed: int
) -> list[dict[str, Any]]:
    """Returns a few random test answers. Each token comes with whether it is labelled positive, and its chance."""
    shown = []
    for number in np.random.default_rng(seed).permutation(test_answers)[:_SHOWN_ANSWERS]:
        aligned = examples.answers[number]
        rows = np.flatnonzero(examples.token_codes.document_ids == number)
        is_positive = np.zeros(len(rows), bool)
        for span, tokens in zip(aligned.answer.spans, aligned.spans, strict=True):
            is_positive[tokens] |= span.label == POSITIVE
        texts = [examples.tokens[row] for row in rows]
        chances = _plain(probe.score_codes(rows_of(examples.token_codes, rows)))
        columns = zip(texts, is_positive.tolist(), chances, strict=True)
        shown.append({"origin": aligned.answer.origin, "tokens": list(columns)})
    return shown


def _what_blocks_fire_on(probe: Probe, examples: Examples, test_answers: Int[np.ndarray, " n"]) -> dict[str, Any]:
    """Returns each block's `top_tokens` in the test answers, and `examples` of them with the text before."""
    codes = examples.token_codes
    tokens = examples.tokens
    rows = np.flatnonzero(np.isin(codes.document_ids, test_answers))
    units = SparseUnits.of_codes(codes, len(probe.dictionary.frames), rows)
    top_tokens = {}
    passages = {}
    for block in named_blocks(probe.comparison):
        places, coordinates = units.block(block)
        norms = np.linalg.norm(coordinates @ probe.dictionary.stretches[block], axis=1)
        strongest_first = np.argsort(-norms)
        strongest_rows = rows[places[strongest_first]]

        energies: dict[str, float] = collections.defaultdict(float)
        for row, norm in zip(strongest_rows[:_STRONGEST_FIRINGS], norms[strongest_first], strict=False):
            energies[tokens[row]] += norm**2
        top_tokens[str(block)] = sorted(energies, key=energies.__getitem__, reverse=True)[:_TOP_TOKENS]

        _, first_of_each_answer = np.unique(codes.document_ids[strongest_rows], return_index=True)
        shown_rows = strongest_rows[np.sort(first_of_each_answer)[:_SHOWN_PASSAGES]]
        starts = shown_rows - np.minimum(_TOKENS_BEFORE, codes.positions[shown_rows])
        passages[str(block)] = [
            ["".join(tokens[start:row]), tokens[row]] for start, row in zip(starts, shown_rows, strict=True)
        ]
    return {"top_tokens": top_tokens, "examples": passages}


def _plain(scores: np.ndarray) -> list[Any]:
    """Returns each token's score or scores for JSON, with None for a masked token."""
    return [None if np.isnan(score).any() else score.tolist() for score in scores]
