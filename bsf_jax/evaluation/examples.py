"""Turns labelled texts into the examples that probes are fitted on: single tokens, or pooled spans."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, LabelledTokens
from bsf_jax.analysis.probing.pooling import pool
from bsf_jax.analysis.probing.splits import check_enough_groups
from bsf_jax.analysis.probing.two_classes import check_two_classes
from bsf_jax.encoding.texts import encode_rows
from bsf_jax.evaluation.answers import Aligned, EncodedAnswers, align, encode_answers, has_long_prompts, rows_of
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.label_words import FILLER, LEFT_OUT, Concept
from bsf_jax.formats.labels import Labelled
from bsf_jax.lm import LanguageModel

MASKED = "masked for an outlying norm, as an attention sink is"
NOT_RENDERED = "only white space, or dropped by the chat template"

Reading = Literal["each_token", "last_token", "pooled"]  # what a span gives: an example a token, or one example


class Examples(NamedTuple):
    """The examples, and the texts that they come from."""

    data: LabelledTokens  # a row for each example; its `codes.document_ids` are places in `answers`
    answers: list[Aligned]
    whole_windows: bool  # the model read each prompt and its answer in one window
    # These have a row for every token of the answers, labelled or not.
    token_codes: PackedCodes
    tokens: list[str]


class _Batch(NamedTuple):
    """The examples from some of the answers."""

    codes: PackedCodes
    sae_codes: PackedCodes | None
    labels: Int[np.ndarray, " n"]
    residuals: Float[np.ndarray, "n d"]
    texts: list[str]


def label_activations(
    dictionary: Dictionary, model: LanguageModel, labelled: Labelled, last_only: bool = False
) -> LabelledTokens:
    """Runs the model over labelled texts. Returns each usable token's activation, code, label and group."""
    return encode_examples(dictionary, model, labelled, "last_token" if last_only else "each_token").data


def encode_examples(
    dictionary: Dictionary, model: LanguageModel, labelled: Labelled, reading: Reading, sae: Dictionary | None = None
) -> Examples:
    """Runs the model over labelled texts, and makes examples of their spans. It counts what it leaves out."""
    answers = []
    with left_out.Counts() as omitted:
        for answer in labelled.answers:
            aligned = align(model.repository, answer)
            if aligned.answer_tokens:
                answers.append(aligned)
            else:
                omitted.add("row", NOT_RENDERED, answer.origin)
    group_names, groups = np.unique(np.array([each.answer.group for each in answers], object), return_inverse=True)
    if labelled.concept.kind == "two_classes":
        _check_before_running_the_model(answers, reading)
    check_enough_groups(len(group_names))

    whole_windows = has_long_prompts(dictionary, answers)
    batches = []
    token_codes = []
    tokens = []
    with left_out.Counts() as omitted:
        for encoded in encode_answers(dictionary, model, answers, whole_windows):
            sae_codes = None
            if sae:
                ids = encoded.codes.token_ids, encoded.codes.document_ids, encoded.codes.positions
                sae_codes = encode_rows(sae, encoded.residuals, *ids)
            if reading == "pooled":
                batches.append(_pooled_examples(encoded, sae_codes, omitted))
            else:
                batches.append(_token_examples(encoded, sae_codes, labelled.concept, reading, omitted))
            token_codes.append(encoded.codes)
            tokens += encoded.tokens
    data = _joined(batches, dictionary, sae, labelled.concept, groups)
    return Examples(data, answers, whole_windows, PackedCodes.join(token_codes), tokens)


def label_tokens(
    aligned: Aligned, kept: Bool[np.ndarray, " T"], last_only: bool, omitted: left_out.Counts
) -> Int[np.ndarray, " T"]:
    """Returns the label of each of an answer's tokens, and adds what that leaves out to `omitted`.

    With `last_only`, only a span's last kept token counts, since the model has not read the whole span before it.
    """
    origin = aligned.answer.origin
    labels = np.full(aligned.answer_tokens, FILLER)
    for span, tokens in sorted(zip(aligned.answer.spans, aligned.spans, strict=True), key=lambda pair: pair[0].label):
        labels[tokens] = span.label
    omitted.add("token", MASKED, origin, int((labels[~kept] != LEFT_OUT).sum()))
    labels[~kept] = LEFT_OUT

    in_span = np.zeros(len(labels), bool)
    is_last = np.zeros(len(labels), bool)
    for label, tokens in _usable_spans(aligned, kept, omitted):
        in_span[tokens] = True
        counted = tokens[-1:] if last_only else tokens
        if label in labels[counted]:
            is_last[tokens[-1]] = True
        else:
            omitted.add("span", "covered by a span with another label", origin)
    if last_only:
        is_early = in_span & ~is_last
        omitted.add("token", "only the last token of each span is used", count=int(is_early.sum()))
        labels[is_early] = LEFT_OUT
    return labels


def _usable_spans(
    aligned: Aligned, kept: Bool[np.ndarray, " T"], omitted: left_out.Counts
) -> list[tuple[int, Int[np.ndarray, " n"]]]:
    """Returns the label and the kept tokens of each span that has both."""
    spans = []
    for span, tokens in zip(aligned.answer.spans, aligned.spans, strict=True):
        if span.label == LEFT_OUT:
            continue  # `read_labels` has counted it
        if not len(tokens):
            omitted.add("span", NOT_RENDERED, aligned.answer.origin)
        elif not kept[tokens].any():
            omitted.add("span", f"every token is {MASKED}", aligned.answer.origin)
        else:
            spans.append((span.label, tokens[kept[tokens]]))
    return spans


def _check_before_running_the_model(answers: Sequence[Aligned], reading: Reading) -> None:
    """Refuses labels of one class. Which tokens are masked is not known yet, so nothing is counted here."""
    labels = [np.empty(0, int)]
    for each in answers:
        if reading == "pooled":
            labels.append(np.array([span.label for span in each.answer.spans], int))
        else:
            all_kept = np.ones(each.answer_tokens, bool)
            labels.append(label_tokens(each, all_kept, reading == "last_token", left_out.Counts()))
    check_two_classes(np.concatenate(labels))


def _token_examples(
    encoded: EncodedAnswers, sae_codes: PackedCodes | None, concept: Concept, reading: Reading, omitted: left_out.Counts
) -> _Batch:
    by_answer = [
        label_tokens(aligned, encoded.codes.kept[rows], reading == "last_token", omitted)
        for aligned, rows in encoded.answer_rows()
    ]
    labels = np.concatenate(by_answer)
    # A token outside every span is an example only for two classes, where it is "not positive".
    rows = np.flatnonzero(labels >= FILLER if concept.kind == "two_classes" else labels > FILLER)
    return _Batch(
        codes=rows_of(encoded.codes, rows),
        sae_codes=sae_codes and rows_of(sae_codes, rows),
        labels=labels[rows],
        residuals=encoded.residuals[rows],
        texts=[encoded.tokens[row] for row in rows],
    )


def _pooled_examples(encoded: EncodedAnswers, sae_codes: PackedCodes | None, omitted: left_out.Counts) -> _Batch:
    labels = []
    spans = []
    for aligned, rows in encoded.answer_rows():
        kept = encoded.codes.kept[rows]
        omitted.add("token", MASKED, aligned.answer.origin, int((~kept).sum()))
        for label, tokens in _usable_spans(aligned, kept, omitted):
            labels.append(label)
            spans.append(rows.start + tokens)
    residuals = np.empty((len(spans), encoded.residuals.shape[1]), np.float32)
    for i, span in enumerate(spans):
        residuals[i] = encoded.residuals[span].mean(0, dtype=np.float32)
    return _Batch(
        codes=pool(encoded.codes, spans),
        sae_codes=sae_codes and pool(sae_codes, spans),
        labels=np.array(labels, int),
        residuals=residuals,
        texts=["".join(encoded.tokens[row] for row in span) for span in spans],
    )


def _joined(
    batches: Sequence[_Batch],
    dictionary: Dictionary,
    sae: Dictionary | None,
    concept: Concept,
    group_of_answer: Int[np.ndarray, " answers"],
) -> LabelledTokens:
    labels = np.concatenate([batch.labels for batch in batches])
    if concept.kind == "many_classes":
        labels = labels - 1
    elif concept.kind == "number":
        labels = np.array(concept.values)[labels - 1]
    # For the control that looks labels up, examples with the same text share an id, even if they are spans.
    text_ids: dict[str, int] = {}
    ids = [text_ids.setdefault(text.strip(), len(text_ids)) for batch in batches for text in batch.texts]
    codes = dataclasses.replace(PackedCodes.join([batch.codes for batch in batches]), token_ids=np.array(ids, int))
    return LabelledTokens(
        dictionary=dictionary,
        codes=codes,
        labels=labels,
        groups=group_of_answer[codes.document_ids],
        positions=codes.positions,
        residuals=np.concatenate([batch.residuals for batch in batches]),
        sae=(sae, PackedCodes.join([batch.sae_codes for batch in batches if batch.sae_codes])) if sae else None,
        kind=concept.kind,
        classes=concept.classes,
    )
