"""Turns labelled texts into the examples that probes are fitted on: single tokens, or pooled spans."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, LabelledTokens
from bsf_jax.analysis.probing.pooling import pool
from bsf_jax.analysis.probing.splits import check_enough_groups
from bsf_jax.analysis.probing.two_classes import check_two_classes
from bsf_jax.encoding.texts import encode_rows
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.lm import LanguageModel
from bsf_jax.lm.repository import Repository
from bsf_jax.probing.answers import Aligned, EncodedAnswers, align, encode_answers, has_long_prompts, rows_of
from bsf_jax.readers.conversations import RefusedChat
from bsf_jax.readers.label_words import FILLER, LEFT_OUT, Concept
from bsf_jax.readers.labels import Answer, Labelled

_log = logging.getLogger(__name__)
NOT_RENDERED = "only white space, or dropped by the chat template"

Reading = Literal["each_token", "last_token", "pooled"]  # what a span gives: an example a token, or one example


class Examples(NamedTuple):
    """The examples, and the texts that they come from."""

    data: LabelledTokens  # a row for each example; its `codes.document_ids` are places in `answers`
    other_codes: list[PackedCodes]  # the same examples, in each of the other dictionaries
    answers: list[Aligned]
    whole_windows: bool  # the model read each prompt and its answer in one window
    # These have a row for every token of the answers, labelled or not.
    token_codes: PackedCodes
    tokens: list[str]


class _Batch(NamedTuple):
    """The examples from some of the answers."""

    codes: list[PackedCodes]  # in each dictionary
    labels: Int[np.ndarray, " n"]
    residuals: Float[np.ndarray, "n d"]
    texts: list[str]


def default_reading(labelled: Labelled) -> Reading:
    """Of two classes, spans give each of their tokens, and a whole text gives its last. Other labels are pooled.

    A statement is neither true nor false before its end, and the first token of a number does not tell its value.
    """
    if labelled.concept.kind != "two_classes":
        return "pooled"
    return "each_token" if labelled.has_spans else "last_token"


def what_is_read(labelled: Labelled, reading: Reading) -> str:
    """Returns a phrase for the examples, such as "the last token of each text"."""
    parts = {"each_token": "every token", "last_token": "the last token", "pooled": "the pooled tokens"}
    return f"{parts[reading]} of each {'span' if labelled.has_spans else 'text'}"


def encode_examples(
    dictionary: Dictionary, model: LanguageModel, labelled: Labelled, reading: Reading, others: Sequence[Dictionary]
) -> Examples:
    """Runs the model over labelled texts, and makes examples of their spans. It counts what it leaves out.

    `others` are more dictionaries of the same activations, which encode the same examples.
    """
    answers = align_all(model.repository, labelled.answers)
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
            ids = encoded.codes.token_ids, encoded.codes.document_ids, encoded.codes.positions
            codes = [encoded.codes, *(encode_rows(other, encoded.residuals, *ids) for other in others)]
            if reading == "pooled":
                batches.append(_pooled_examples(encoded, codes, dictionary.normalization.max_norm, omitted))
            else:
                batches.append(_token_examples(encoded, codes, labelled.concept, reading, omitted))
            token_codes.append(encoded.codes)
            tokens += encoded.tokens
    data = _joined(batches, dictionary, labelled.concept, groups)
    assert data.residuals is not None
    if reading == "last_token" and (outlying := int((~dictionary.keeps(data.residuals)).sum())):
        _log.warning(
            f"{outlying:,} of the {len(data.labels):,} tokens that are read have an outlying norm, as an attention "
            "sink has. The dictionary was not trained on such tokens, so --pool may score higher."
        )
    other_codes = [PackedCodes.join([batch.codes[i + 1] for batch in batches]) for i in range(len(others))]
    return Examples(data, other_codes, answers, whole_windows, PackedCodes.join(token_codes), tokens)


def align_all(repository: Repository, labelled: Sequence[Answer]) -> list[Aligned]:
    """Aligns each answer. It leaves out those that the chat template refuses or drops, unless it refuses most."""
    answers = []
    refusals = []
    with left_out.Counts() as omitted:
        for answer in labelled:
            try:
                aligned = align(repository, answer)
            except RefusedChat as error:
                refusals.append(f"{answer.origin} ({error})")
                continue
            if aligned.answer_tokens:
                answers.append(aligned)
            else:
                omitted.add("row", NOT_RENDERED, answer.origin)
        if 2 * len(refusals) > len(labelled):
            raise BsfError(
                f"{len(refusals):,} of the {len(labelled):,} labelled texts do not fit the model's chat "
                f"template. The first is {refusals[0]}."
            )
        for refusal in refusals:
            omitted.add("row", "the chat template refuses it, or changes its answer", refusal)
    return answers


def label_tokens(aligned: Aligned, last_only: bool, omitted: left_out.Counts) -> Int[np.ndarray, " T"]:
    """Returns the label of each of an answer's tokens, and adds what that leaves out to `omitted`.

    With `last_only`, only a span's last token counts, since the model has not read the whole span before it.
    """
    origin = aligned.answer.origin
    labels = np.full(aligned.answer_tokens, FILLER)
    for span, tokens in sorted(zip(aligned.answer.spans, aligned.spans, strict=True), key=lambda pair: pair[0].label):
        labels[tokens] = span.label

    in_span = np.zeros(len(labels), bool)
    is_last = np.zeros(len(labels), bool)
    for label, tokens in _usable_spans(aligned, omitted):
        in_span[tokens] = True
        counted = tokens[-1:] if last_only else tokens
        if label in labels[counted]:
            is_last[tokens[-1]] = True
        else:
            omitted.add("span", "covered by a span with another label", origin)
    if last_only:
        is_early = in_span & ~is_last
        omitted.add("token", "only the last token of each span or text is used", count=int(is_early.sum()))
        labels[is_early] = LEFT_OUT
    return labels


def _usable_spans(aligned: Aligned, omitted: left_out.Counts) -> list[tuple[int, Int[np.ndarray, " n"]]]:
    """Returns the label and the tokens of each span that has both."""
    spans = []
    for span, tokens in zip(aligned.answer.spans, aligned.spans, strict=True):
        if span.label == LEFT_OUT:
            continue  # `read_labels` has counted it
        if len(tokens):
            spans.append((span.label, tokens))
        else:
            omitted.add("span", NOT_RENDERED, aligned.answer.origin)
    return spans


def _check_before_running_the_model(answers: Sequence[Aligned], reading: Reading) -> None:
    """Refuses labels of one class. What is left out is counted later."""
    labels = [np.empty(0, int)]
    for each in answers:
        if reading == "pooled":
            labels.append(np.array([span.label for span in each.answer.spans], int))
        else:
            labels.append(label_tokens(each, reading == "last_token", left_out.Counts()))
    check_two_classes(np.concatenate(labels))


def _token_examples(
    encoded: EncodedAnswers, codes: list[PackedCodes], concept: Concept, reading: Reading, omitted: left_out.Counts
) -> _Batch:
    labels = np.concatenate([label_tokens(aligned, reading == "last_token", omitted) for aligned in encoded.answers])
    # A token outside every span is an example only for two classes, where it is "not positive".
    rows = np.flatnonzero(labels >= FILLER if concept.kind == "two_classes" else labels > FILLER)
    return _Batch(
        codes=[rows_of(each, rows) for each in codes],
        labels=labels[rows],
        residuals=encoded.residuals[rows],
        texts=[encoded.tokens[row] for row in rows],
    )


def _pooled_examples(
    encoded: EncodedAnswers, codes: list[PackedCodes], max_norm: float, omitted: left_out.Counts
) -> _Batch:
    labels = []
    spans = []
    for aligned, rows in encoded.answer_rows():
        for label, tokens in _usable_spans(aligned, omitted):
            labels.append(label)
            spans.append(rows.start + tokens)
    residuals = np.empty((len(spans), encoded.residuals.shape[1]), np.float32)
    for i, span in enumerate(spans):
        x = encoded.residuals[span].astype(np.float32)
        # An attention sink would swamp the mean, so it counts as if it had the largest norm that training takes.
        excess = np.maximum(1, np.linalg.norm(x, axis=1, keepdims=True) / max_norm)
        residuals[i] = (x / excess).mean(0)
    return _Batch(
        codes=[pool(each, spans) for each in codes],
        labels=np.array(labels, int),
        residuals=residuals,
        texts=["".join(encoded.tokens[row] for row in span) for span in spans],
    )


def _joined(
    batches: Sequence[_Batch],
    dictionary: Dictionary,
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
    codes = dataclasses.replace(PackedCodes.join([batch.codes[0] for batch in batches]), token_ids=np.array(ids, int))
    return LabelledTokens(
        dictionary=dictionary,
        codes=codes,
        labels=labels,
        groups=group_of_answer[codes.document_ids],
        positions=codes.positions,
        residuals=np.concatenate([batch.residuals for batch in batches]),
        kind=concept.kind,
        classes=concept.classes,
    )
