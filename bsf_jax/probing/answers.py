"""Puts answers after their prompts, finds their spans' tokens, and runs them through the model."""

import dataclasses
import itertools
import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary
from bsf_jax.analysis.probing.pooling import rows_of
from bsf_jax.corpus.chat import render_chat
from bsf_jax.corpus.tokenizer import tokenizer_of
from bsf_jax.encoding.request import USUAL_CONTEXT
from bsf_jax.encoding.texts import added_positions, encode_documents
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import Document
from bsf_jax.formats.windows import ranges
from bsf_jax.lm import LanguageModel
from bsf_jax.lm.repository import Repository
from bsf_jax.readers.conversations import RefusedChat
from bsf_jax.readers.labels import Answer

_log = logging.getLogger(__name__)
_THINKING_TAG = re.compile(r"(</?think>)")
_TOKENS_AT_ONCE = 2**18


class Aligned(NamedTuple):
    """An answer after its prompt, with its spans changed from characters to tokens."""

    answer: Answer
    document: Document  # the prompt and the answer, as the model reads them
    prompt_tokens: int
    answer_tokens: int
    spans: list[Int[np.ndarray, " n"]]  # each span's tokens, counted from the answer's first


class EncodedAnswers(NamedTuple):
    """A row for each token of some answers. Their prompts have none."""

    codes: PackedCodes  # a document is an answer, and a position is a place in it, from 0
    tokens: list[str]
    residuals: Float[np.ndarray, "N d"]


class _Piece(NamedTuple):
    """A stretch of an answer that the model reads unchanged."""

    start: int  # in the answer
    stop: int
    shift: int  # add it to a place in the answer, to get the place in the document


def align(repository: Repository, answer: Answer) -> Aligned:
    """Finds the tokens that each span overlaps. A token's own white space does not count."""
    is_chat = bool(answer.before and repository.tokenizer.chat_template)
    text, pieces = _as_chat(repository, answer) if is_chat else _as_plain_text(answer)
    if not repository.tokenizer.is_fast:
        raise BsfError(f"Labels cannot be placed, since the tokenizer of {repository.name} gives no offsets.")
    found = repository.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    inner = tokenizer_of(repository).special.between_delimiters(np.array(found["input_ids"], int))
    offsets = found["offset_mapping"][inner]
    answer_start = pieces[0].start + pieces[0].shift if pieces else len(text)
    answer_offsets = [(start, stop) for start, stop in offsets if stop > answer_start]
    tokens = [text[start:stop] for start, stop in answer_offsets]
    stops = np.array([stop for _, stop in answer_offsets], int)
    starts = stops - np.array([len(token.lstrip() or token) for token in tokens], int)
    spans = []
    for span in answer.spans:
        is_inside = np.zeros(len(tokens), bool)
        for piece in pieces:
            start = max(span.start, piece.start) + piece.shift
            stop = min(span.stop, piece.stop) + piece.shift
            if start < stop:
                is_inside |= (stops > start) & (starts < stop)
        spans.append(np.flatnonzero(is_inside))
    document = Document(text, answer.origin, {}, is_chat)
    return Aligned(answer, document, len(offsets) - len(tokens), len(tokens), spans)


def has_long_prompts(dictionary: Dictionary, aligned: Sequence[Aligned]) -> bool:
    """Says whether a prompt fills over half a window, as one does that holds the sources of its answer."""
    return any(2 * each.prompt_tokens > _trained_context(dictionary) for each in aligned)


def encode_answers(
    dictionary: Dictionary, model: LanguageModel, aligned: Sequence[Aligned], whole: bool
) -> Iterator[EncodedAnswers]:
    """Runs the model over the prompts and answers, and yields the answers' tokens, a batch of answers at a time.

    The model reads windows of the dictionary's context length. With `whole`, it reads windows as long as it can.
    """
    lengths = np.array([each.prompt_tokens + each.answer_tokens for each in aligned])
    positions = lengths + added_positions(dictionary, model)
    context = _trained_context(dictionary)
    if whole and dictionary.site and positions.max() > context:
        needed = 2 ** int(positions.max() - 1).bit_length()
        longer = min(needed, getattr(model.config, "max_position_embeddings", None) or needed)
        _log.warning(
            f"So that the model sees the long prompts, it reads up to {longer:,} tokens at once. The dictionary was "
            f"trained on windows of {context:,}, and may do worse on longer ones."
        )
        context = longer
        dictionary = dataclasses.replace(dictionary, site=dataclasses.replace(dictionary.site, context_length=context))
    with left_out.Counts() as omitted:
        for each, length in zip(aligned, positions, strict=True):
            if each.prompt_tokens and length > context:
                cause = f"the model reads {context:,} tokens at a time, so the end of the answer is read without it"
                omitted.add("prompt", cause, each.answer.origin)

    batch_numbers = lengths.cumsum() // _TOKENS_AT_ONCE
    batch_starts = np.flatnonzero(np.diff(batch_numbers, prepend=-1)).tolist()
    batches = list(itertools.pairwise([*batch_starts, len(aligned)]))
    for first, stop in tqdm(batches, desc="Reading texts", unit="batch", disable=len(batches) == 1, leave=False):
        answers = aligned[first:stop]
        encoded, x = encode_documents(dictionary, model, [each.document for each in answers])
        answer_lengths = np.array([each.answer_tokens for each in answers])
        ends = lengths[first:stop].cumsum()
        rows = ranges(ends - answer_lengths, ends)  # an answer is the end of its document
        codes = dataclasses.replace(
            rows_of(encoded.codes, rows),
            document_ids=np.repeat(np.arange(first, stop), answer_lengths),
            positions=ranges(np.zeros_like(answer_lengths), answer_lengths),
        )
        yield EncodedAnswers(codes, encoded.tokens(rows), x[rows])


def _as_plain_text(answer: Answer) -> tuple[str, list[_Piece]]:
    prompt = "".join(f"{message['content']}\n\n" for message in answer.before)
    body = answer.text.strip()
    start = answer.text.index(body)
    return prompt + body, [_Piece(start, start + len(body), len(prompt) - start)]


def _as_chat(repository: Repository, answer: Answer) -> tuple[str, list[_Piece]]:
    """Renders the chat up to the answer's end, and finds where the template puts each part of the answer.

    A template may move or drop the reasoning between <think> tags, and its own words may spell the answer. So the
    chat is rendered a second time, with a marker in the place of each part.
    """

    def render(content: str) -> str:
        return render_chat(repository, [*answer.before, {"role": "assistant", "content": content}])

    key = uuid.uuid4().hex
    marked = ""
    stretches: list[tuple[int, int]] = []
    reached = 0
    for part in _THINKING_TAG.split(answer.text):
        body = part.strip()
        if body and not _THINKING_TAG.fullmatch(body):
            marked += part.replace(body, f"{key}{len(stretches)}{key}")
            stretches.append((reached + part.index(body), reached + part.index(body) + len(body)))
        else:
            marked += part
        reached += len(part)

    text = ""
    pieces = []
    around = render(marked.strip()).split(key)
    for template_text, number in zip(around[::2], around[1::2], strict=False):
        start, stop = stretches[int(number)]
        text += template_text
        pieces.append(_Piece(start, stop, len(text) - start))
        text += answer.text[start:stop]
    if not render(answer.text.strip()).startswith(text):
        raise RefusedChat("The chat template changes the answer, so its spans cannot be placed.")
    return text, pieces


def _trained_context(dictionary: Dictionary) -> int:
    return (dictionary.site and dictionary.site.context_length) or USUAL_CONTEXT
