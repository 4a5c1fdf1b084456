"""Fits probes on labelled answers, and scores new answers with them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, LabelledTokens, Probe, compare_probes
from bsf_jax.analysis.probing.comparison import check_two_classes
from bsf_jax.analysis.probing.features import SparseUnits
from bsf_jax.analysis.probing.splits import check_enough_groups
from bsf_jax.encoding.texts import encode_rows
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.answers import Aligned, align, encode_answers, has_long_prompts
from bsf_jax.formats.label_words import FILLER, LEFT_OUT, POSITIVE
from bsf_jax.formats.labels import Answer, Labelled
from bsf_jax.formats.windows import edges_of
from bsf_jax.lm import LanguageModel

_log = logging.getLogger(__name__)
_SHOWN_ANSWERS, _SHOWN_EXAMPLES, _CONTEXT = 8, 5, 14
_MASKED = "masked for an outlying norm, as an attention sink is"
_NOT_RENDERED = "only white space, or dropped by the chat template"


def fit_probes(
    dictionary: Dictionary,
    model: LanguageModel,
    labelled: Labelled,
    sae: Dictionary | None = None,
    units: int = 4,
    last_only: bool = False,
    seed: int = 0,
) -> Probe:
    """Compares probes for the labels, and returns the group lasso's.

    With `last_only`, only a span's last kept token counts: before it, the model cannot know what the claim is.
    """
    aligned = []
    with left_out.Counts() as omitted:
        for answer in labelled.answers:
            if (each := align(model.repository, answer)).answer_tokens:
                aligned.append(each)
            else:
                omitted.add("row", _NOT_RENDERED, answer.origin)
    names, groups = np.unique([each.answer.group for each in aligned], return_inverse=True)
    # Labels that cannot be used are refused before the model runs. What is left out is counted afterwards.
    unmasked = [label_tokens(each, np.ones(each.answer_tokens, bool), last_only, left_out.Counts()) for each in aligned]
    check_two_classes(np.concatenate([np.empty(0, int), *unmasked]))
    check_enough_groups(len(names))
    classes = labelled.classes.names
    _log.info(f"{len(aligned):,} answers in {len(names):,} groups. The probes detect {classes['positive']!r}.")

    whole = has_long_prompts(dictionary, aligned)
    codes, tokens, x = encode_answers(dictionary, model, aligned, whole)
    kept = np.split(codes.kept, edges_of(np.array([each.answer_tokens for each in aligned]))[1:-1])
    with left_out.Counts() as omitted:
        labels = [label_tokens(each, mask, last_only, omitted) for each, mask in zip(aligned, kept, strict=True)]
    of = codes.document_ids
    latents = (sae, encode_rows(sae, x, of, of, of)) if sae else None
    data = LabelledTokens(dictionary, codes, np.concatenate(labels), groups[of], codes.positions, x, latents)

    origins = [each.answer.origin for each in aligned]
    files, of_file = np.unique([origin.rpartition(":")[0] for origin in origins], return_inverse=True)
    subsets = {str(name): of_file[of] == i for i, name in enumerate(files)} if len(files) > 1 else {}
    result: dict[str, Any] = compare_probes(data, units, seed, subsets) | classes
    result |= {"last_token": last_only, "whole_windows": whole, "labels": _counts(labelled, aligned, len(names))}
    shown = np.flatnonzero(data.in_test(seed))
    result["answers"] = _sample_answers(Probe(dictionary, result), data, tokens, origins, shown, seed)
    blocks = {block for task in result["tasks"].values() for block in task["probe"]["units"]}
    result["examples"] = _strongest_tokens(sorted(blocks), data, tokens, shown)
    return Probe(dictionary, result)


def label_tokens(
    aligned: Aligned, kept: Bool[np.ndarray, " T"], last_only: bool, omitted: left_out.Counts
) -> Int[np.ndarray, " T"]:
    """Returns the class of each of an answer's tokens, and adds what that leaves out to `omitted`."""
    origin = aligned.answer.origin
    spans = [(span.label, tokens) for span, tokens in zip(aligned.answer.spans, aligned.spans, strict=True)]
    labels = np.full(aligned.answer_tokens, FILLER)
    for label, tokens in sorted(spans, key=lambda span: span[0]):
        labels[tokens] = label
    omitted.add("token", _MASKED, origin, int((labels[~kept] != LEFT_OUT).sum()))
    labels[~kept] = LEFT_OUT

    is_early = np.zeros(len(labels), bool)
    is_last = np.zeros(len(labels), bool)
    for label, tokens in spans:
        if label == LEFT_OUT:
            continue  # the reader has counted it
        usable = tokens[kept[tokens]]
        counted = usable[-1:] if last_only else usable
        is_early[usable] = True
        if not len(tokens):
            omitted.add("span", _NOT_RENDERED, origin)
        elif not len(usable):
            omitted.add("span", f"every token is {_MASKED}", origin)
        elif not (labels[counted] == label).any():
            omitted.add("span", "covered by a span with another label", origin)
        else:
            is_last[usable[-1]] = True
    if last_only:
        is_early &= ~is_last
        omitted.add("token", "before the last kept token of a span", count=int(is_early.sum()))
        labels[is_early] = LEFT_OUT
    return labels


def score_answers(probe: Probe, model: LanguageModel, answers: Sequence[Answer]) -> list[dict[str, list[Any]]]:
    """Returns each answer's tokens, and for each task, the chance that each token is `probe.positive`."""
    aligned = [align(model.repository, answer) for answer in answers]
    for each in aligned:
        if not each.answer_tokens:
            raise BsfError(f"{each.answer.origin} has no token to score: it is {_NOT_RENDERED}.")
    codes, tokens, _ = encode_answers(probe.dictionary, model, aligned, probe.comparison.get("whole_windows", False))
    left_out.report(int((~codes.kept).sum()), "token", _MASKED)
    chances = {task: _plain(probe.score_codes(codes, task)) for task in probe.comparison["tasks"]}
    edges = edges_of(np.array([each.answer_tokens for each in aligned]))
    columns = {"tokens": tokens} | chances
    return [{name: column[rows] for name, column in columns.items()} for rows in map(slice, edges[:-1], edges[1:])]


def _counts(labelled: Labelled, aligned: Sequence[Aligned], groups: int) -> dict[str, Any]:
    unplaced = labelled.unplaced + [each.answer.origin for each in aligned for span in each.spans if not len(span)]
    return {
        "answers": len(aligned),
        "groups": groups,
        "unannotated": labelled.unannotated,
        "spans": sum(len(each.spans) for each in aligned) + len(labelled.unplaced),
        "unplaced": len(unplaced),
        "unplaced_in": sorted(set(unplaced)),
    }


def _sample_answers(
    probe: Probe,
    data: LabelledTokens,
    tokens: Sequence[str],
    origins: Sequence[str],
    shown: Int[np.ndarray, " n"],
    seed: int,
) -> list[dict[str, Any]]:
    """Returns a few random answers from the rows that are `shown`, with each token's label and chance."""
    of = data.codes.document_ids
    chances = probe.score_codes(data.codes)
    answers = []
    for answer in np.random.default_rng(seed).permutation(np.unique(of[shown]))[:_SHOWN_ANSWERS]:
        rows = np.flatnonzero(of == answer).tolist()
        columns = [tokens[row] for row in rows], (data.labels[rows] == POSITIVE).tolist(), _plain(chances[rows])
        answers.append({"origin": origins[answer], "tokens": list(zip(*columns, strict=True))})
    return answers


def _strongest_tokens(
    blocks: Sequence[int], data: LabelledTokens, tokens: Sequence[str], shown: Int[np.ndarray, " n"]
) -> dict[str, list[list[str]]]:
    """Returns each block's strongest tokens, one from an answer, each with the text before it."""
    units = SparseUnits.of_codes(data.codes, len(data.dictionary.frames), shown)
    examples = {}
    for block in blocks:
        places, coordinates = units.block(block)
        norms = np.linalg.norm(coordinates @ data.dictionary.stretches[block], axis=1)
        strongest = shown[places[np.argsort(-norms)]]
        firsts = np.sort(np.unique(data.codes.document_ids[strongest], return_index=True)[1])
        examples[str(block)] = [
            ["".join(tokens[row - min(_CONTEXT, data.positions[row]) : row]), tokens[row]]
            for row in strongest[firsts[:_SHOWN_EXAMPLES]]
        ]
    return examples


def _plain(chances: np.ndarray) -> list[float | None]:
    return [None if np.isnan(chance) else round(chance, 4) for chance in chances.tolist()]
