"""Turns labelled texts into the examples that probes are fitted on: single tokens, or pooled spans."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, LabelledTokens
from bsf_jax.analysis.probing.pooling import pool, rows_of
from bsf_jax.analysis.probing.splits import check_enough_groups
from bsf_jax.analysis.probing.two_classes import check_two_classes
from bsf_jax.encoding.texts import encode_rows
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.lm import LanguageModel
from bsf_jax.lm.repository import Repository
from bsf_jax.probing.answers import Aligned, align, encode_answers, has_long_prompts
from bsf_jax.readers.conversations import RefusedChat
from bsf_jax.readers.label_words import FILLER, LEFT_OUT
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
    concept = labelled.concept
    answers = align_all(model.repository, labelled.answers)
    with left_out.Counts() as omitted:
        # A token outside every span is an example only for two classes, where it is "not positive".
        chosen = [_examples_in(each, reading, concept.kind == "two_classes", omitted) for each in answers]
    labels = np.array([label for examples in chosen for label, _ in examples], int)
    if concept.kind == "two_classes":
        check_two_classes(labels)
    else:
        labels = np.array(concept.values)[labels - 1] if concept.kind == "number" else labels - 1
    group_names, groups = np.unique(np.array([each.answer.group for each in answers], object), return_inverse=True)
    check_enough_groups(len(group_names))

    whole_windows = has_long_prompts(dictionary, answers)
    batches_of_codes = []  # in each dictionary
    residuals = []
    texts = []
    token_codes = []
    tokens = []
    for encoded in encode_answers(dictionary, model, answers, whole_windows):
        ids = encoded.codes.token_ids, encoded.codes.document_ids, encoded.codes.positions
        in_each = [encoded.codes, *(encode_rows(other, encoded.residuals, *ids) for other in others)]
        starts = np.flatnonzero(encoded.codes.positions == 0)
        spans = [start + places for start in starts for _, places in chosen[encoded.codes.document_ids[start]]]
        if reading == "pooled":
            batches_of_codes.append([pool(codes, spans) for codes in in_each])
            residuals.append(_means(encoded.residuals, spans, dictionary.normalization.max_norm))
        else:
            rows = np.array(spans, int).ravel()
            batches_of_codes.append([rows_of(codes, rows) for codes in in_each])
            residuals.append(encoded.residuals[rows])
        texts += ["".join(encoded.tokens[row] for row in span).strip() for span in spans]
        token_codes.append(encoded.codes)
        tokens += encoded.tokens

    codes, *other_codes = map(PackedCodes.join, zip(*batches_of_codes, strict=True))
    x = np.concatenate(residuals)
    if reading == "last_token" and (outlying := int((~dictionary.keeps(x)).sum())):
        _log.warning(
            f"{outlying:,} of the {len(x):,} tokens that are read have an outlying norm, as an attention "
            "sink has. The dictionary was not trained on such tokens, so --pool may score higher."
        )
    # For the control that looks labels up, examples with the same text share an id, even if they are spans.
    _, text_ids = np.unique(np.array(texts, object), return_inverse=True)
    data = LabelledTokens(
        dictionary=dictionary,
        codes=dataclasses.replace(codes, token_ids=text_ids),
        labels=labels,
        groups=groups[codes.document_ids],
        positions=codes.positions,
        residuals=x,
        kind=concept.kind,
        classes=concept.classes,
    )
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


def _examples_in(
    aligned: Aligned, reading: Reading, with_filler: bool, omitted: left_out.Counts
) -> list[tuple[int, Int[np.ndarray, " n"]]]:
    """Returns the label and the tokens of each example that an answer gives."""
    if reading == "pooled":
        return _usable_spans(aligned, omitted)
    labels = label_tokens(aligned, reading == "last_token", omitted)
    places = np.flatnonzero(labels >= FILLER if with_filler else labels > FILLER)
    return list(zip(labels[places].tolist(), places[:, None], strict=True))


def _means(
    x: Float[np.ndarray, "N d"], spans: list[Int[np.ndarray, " n"]], max_norm: float
) -> Float[np.ndarray, "spans d"]:
    """Returns each span's mean activation. An attention sink would swamp it, so a norm counts up to `max_norm` only."""
    means = np.empty((len(spans), x.shape[1]), np.float32)
    for i, span in enumerate(spans):
        rows = x[span].astype(np.float32)
        means[i] = (rows / np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True) / max_norm)).mean(0)
    return means
