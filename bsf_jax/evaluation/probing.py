"""Takes labelled answers through the model, to tokens that probes can be fitted on."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bsf_jax.analysis import Dictionary, Encoded, LabelledTokens, Probe, compare_probes
from bsf_jax.analysis.probing.sides import check_enough
from bsf_jax.data.chat import render_chat
from bsf_jax.data.corpus import encode
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.texts import encode_documents, encode_rows
from bsf_jax.formats.labels import FILLER, LEFT_OUT, NOT_SUPPORTED, Answer, Labelled
from bsf_jax.formats.text import Document
from bsf_jax.formats.windows import edges_of
from bsf_jax.lm import LanguageModel
from bsf_jax.lm.repository import Repository

_log = logging.getLogger(__name__)
_SHOWN_ANSWERS, _SHOWN_EXAMPLES, _CONTEXT = 8, 5, 14


class Aligned(NamedTuple):
    document: Document  # the prompt and the answer, as the model reads them
    labels: Int[np.ndarray, " T"]  # a token of the prompt is left out
    first: int  # the answer's first token
    unplaced: int  # spans that touch no token


def align(repository: Repository, answer: Answer, last_only: bool = False) -> Aligned:
    """A token takes the label of a span that it overlaps, its own white space aside."""
    is_chat, body = bool(answer.before and repository.tokenizer.chat_template), answer.text.strip()
    if is_chat:
        whole = render_chat(repository, [*answer.before, {"role": "assistant", "content": body}])
    else:
        whole = "\n\n".join([*(message["content"] for message in answer.before), body])
    if (start := whole.rfind(body)) < 0:
        raise BsfError(f"{answer.origin}: the chat template changes the answer, so its spans cannot be placed.")
    whole, shift = whole[: start + len(body)], start - answer.text.index(body)
    offsets = encode(repository.tokenizer, [whole], is_chat, return_offsets_mapping=True)["offset_mapping"][0]
    stops = np.array([stop for _, stop in offsets], int)
    starts = stops - np.array([len(whole[slice(*span)].lstrip() or whole[slice(*span)]) for span in offsets], int)
    labels, unplaced = np.where(stops > start, FILLER, LEFT_OUT), 0
    for span in sorted(answer.spans, key=lambda span: span.label):
        inside = np.flatnonzero((stops > max(start, span.start + shift)) & (starts < span.stop + shift))
        labels[inside] = LEFT_OUT if last_only else span.label
        labels[inside[-1:]], unplaced = span.label, unplaced + (not len(inside))
    return Aligned(Document(whole, answer.origin, {}, is_chat), labels, int((stops <= start).sum()), unplaced)


def fit_probes(
    dictionary: Dictionary,
    model: LanguageModel,
    labelled: Labelled,
    sae: Dictionary | None = None,
    units: int = 4,
    last_only: bool = False,
    seed: int = 0,
) -> Probe:
    """With `last_only`, only a span's last token counts: before it, the model cannot know what the claim is."""
    answers, aligned = labelled.answers, [align(model.repository, each, last_only) for each in labelled.answers]
    unplaced = labelled.unplaced + [each.document.origin for each in aligned for _ in range(each.unplaced)]
    names, groups = np.unique([answer.group for answer in answers], return_inverse=True)
    check_enough(labels := np.concatenate([each.labels for each in aligned]), len(names))
    counts = {"answers": len(answers), "groups": len(names), "unannotated": labelled.unannotated}
    counts |= {
        "spans": sum(len(answer.spans) for answer in answers) + len(labelled.unplaced),
        "unplaced": len(unplaced),
    }
    _log.info(
        "{answers:,} answers in {groups:,} groups; {unannotated:,} more have no annotations. "
        "{unplaced:,} of {spans:,} spans cannot be placed".format(**counts)
        + (f", the first in {unplaced[0]}." if unplaced else ".")
    )
    encoded, x = encode_documents(dictionary, model, [each.document for each in aligned])
    of, edges = encoded.codes.document_ids, edges_of(np.array([len(each.labels) for each in aligned]))
    positions = np.arange(len(of)) - (edges[:-1] + [each.first for each in aligned])[of]
    data = LabelledTokens(
        dictionary,
        encoded.codes,
        labels,
        groups[of],
        positions,
        x,
        (sae, encode_rows(sae, x, of, of, of)) if sae else None,
    )
    files, of_file = np.unique([answer.origin.rpartition(":")[0] for answer in answers], return_inverse=True)
    subsets = {str(name): of_file[of] == i for i, name in enumerate(files)} if len(files) > 1 else {}
    result = compare_probes(data, units, seed, subsets) | {"labels": counts | {"unplaced_in": sorted(set(unplaced))}}
    return Probe(dictionary, result | _illustrations(Probe(dictionary, result), encoded, data, seed))


def score_answers(probe: Probe, model: LanguageModel, answers: Sequence[Answer]) -> list[dict[str, list[Any]]]:
    """For each answer, its tokens, and for each task the chance that each is not supported."""
    aligned = [align(model.repository, answer) for answer in answers]
    encoded, _ = encode_documents(probe.dictionary, model, [each.document for each in aligned])
    chances = {task: probe.score_codes(encoded.codes, task) for task in probe.comparison["tasks"]}
    rows = [np.flatnonzero(encoded.codes.document_ids == i)[each.first :] for i, each in enumerate(aligned)]
    return [
        {"tokens": encoded.tokens(some)} | {task: _plain(each[some]) for task, each in chances.items()} for some in rows
    ]


def _illustrations(probe: Probe, encoded: Encoded, data: LabelledTokens, seed: int) -> dict[str, Any]:
    """From the test side: some answers at random, and each chosen block's strongest tokens."""
    of, is_shown = encoded.codes.document_ids, data.in_test(seed) & (data.positions >= 0)
    chances, answers, examples = probe.score_codes(encoded.codes), [], {}
    for document in np.random.default_rng(seed).permutation(np.unique(of[is_shown]))[:_SHOWN_ANSWERS]:
        rows = np.flatnonzero(is_shown & (of == document))
        is_false = (data.labels[rows] == NOT_SUPPORTED).tolist()
        answers.append(
            {
                "origin": encoded.documents[document].origin,
                "tokens": list(zip(encoded.tokens(rows), is_false, _plain(chances[rows]), strict=True)),
            }
        )
    for block in {block for task in probe.comparison["tasks"].values() for block in task["probe"]["units"]}:
        firing = encoded.firing(block)
        strongest = [row for row in firing.rows[np.argsort(-firing.norms)] if is_shown[row]]
        peaks = list({of[row]: row for row in strongest[:200][::-1]}.values())[::-1][:_SHOWN_EXAMPLES]
        examples[str(block)] = [
            ["".join(before), last]
            for *before, last in (
                encoded.tokens(slice(row - min(_CONTEXT, data.positions[row]), row + 1)) for row in peaks
            )
        ]
    return {"answers": answers, "examples": examples}


def _plain(chances: np.ndarray) -> list[float | None]:
    return [None if np.isnan(chance) else round(chance, 4) for chance in chances.tolist()]
