"""Turns what a user gives a lens into tokens: a string, a chat, or token ids."""

import logging
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.corpus.chat import render_chat
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document, StoredDocument
from bsf_jax.formats.listing import listed
from bsf_jax.formats.spelling import Spelling
from bsf_jax.lens.resources import Resources
from bsf_jax.lm import Tokens
from bsf_jax.readers.conversations import FIELDS, Messages, render_record
from bsf_jax.readers.records import key_in

_log = logging.getLogger(__name__)
_ENDINGS = ("add_generation_prompt", "continue_final_message")
_MOST_CHARACTERS = 1_000_000  # in one call, since a reading keeps every token's activation in memory

# A string, a chat such as [{"role": "user", "content": "Hello"}], or token ids.
# A chat with options for its template is a record, as in a file: {"messages": [...], "chat_template_kwargs": {...}}.
Text = str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Sequence[int] | Int[np.ndarray, " T"]


class TextTokens(NamedTuple):
    """One text's tokens, without delimiters. Joined, the strings give the text."""

    ids: Int[np.ndarray, " T"]
    strings: list[str]


def is_one_text(value: Any) -> bool:
    """Tells one text from a list of texts. Anything that is neither counts as one, and `tokenize` refuses it."""
    if not _is_list(value):
        return True
    return len(value) > 0 and (isinstance(value[0], numbers.Number) or _is_message(value[0]))


def tokenize(resources: Resources, texts: Sequence[Text], name: str, is_prompt: bool = False) -> list[TextTokens]:
    """Tokenizes the texts of the argument `name`. A chat that is a prompt ends where the assistant writes next."""
    documents = [_document(resources, text, name, is_prompt) for text in texts]
    size = sum(len(document.text if document.token_ids is None else document.token_ids) for document in documents)
    if size > _MOST_CHARACTERS:
        raise BsfError(f"{name} has over {_MOST_CHARACTERS:,} characters or token ids. For so much, use `bsf encode`.")
    results = []
    for index, tokenized in enumerate(resources.tokenizer.tokenize(documents)):
        if not len(tokenized.token_ids):
            where = f"{name}[{index}]" if len(documents) > 1 else name
            raise BsfError(f"{where} is empty.")
        stored = StoredDocument(tokenized.document, tokenized.token_lengths)
        spelling = Spelling.of([(stored, tokenized.token_ids)], resources.vocabulary)
        results.append(TextTokens(tokenized.token_ids, spelling.at(slice(None))))
    return results


def tokenize_prompt(resources: Resources, prompt: Text) -> TextTokens:
    """Tokenizes one prompt that the model is to go on from. It is never cut, since that would change the prediction."""
    if not is_one_text(prompt):
        raise BsfError(f"prompt must be one text or one chat, not {reprlib.repr(prompt)}.")
    (tokens,) = tokenize(resources, [prompt], "prompt", is_prompt=True)
    if not resources.model.predicts:
        raise BsfError(f"{resources.model.repository.name} does not predict the next token.")
    resources.model.check_site(resources.site.layer, len(resources.delimiters.opening) + len(tokens.ids))
    window = resources.site.context_length - resources.delimiters.positions
    if 0 < window < len(tokens.ids):
        _log.warning(
            f"The prompt has {len(tokens.ids):,} tokens, and the dictionary was trained on windows of "
            f"{window}. It may describe the later tokens badly."
        )
    return tokens


def as_batch(resources: Resources, prompts: Sequence[Int[np.ndarray, " T"]]) -> Tokens:
    """Returns the rows that the model reads for some prompts: BOS or its like, a prompt's ids, and any padding."""
    rows = [[*resources.delimiters.opening, *token_ids] for token_ids in prompts]
    lengths = np.array([len(row) for row in rows])
    padded = [np.pad(row, (0, lengths.max() - len(row))) for row in rows]
    return Tokens.from_mask(np.array(padded, np.int32), np.arange(lengths.max()) < lengths[:, None])


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not key_in(value, *FIELDS)


def _is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple)


def _document(resources: Resources, text: Any, name: str, is_prompt: bool) -> Document:
    if isinstance(text, str):
        return Document(_valid_unicode(str(text)), name, {})
    record = dict(text) if isinstance(text, Mapping) else {}
    items = record.pop(key) if (key := key_in(record, *FIELDS)) else text
    if _is_list(items) and len(items):
        if all(map(_is_message, items)):
            chat = _chat_text(resources, list(items), record, name, is_prompt)
            return Document(_valid_unicode(chat), name, {}, is_chat=True)
        if not key and all(isinstance(token, numbers.Integral) for token in items):
            return Document("", name, {}, token_ids=np.asarray(items))
    raise BsfError(
        f"{name} must be a string, a list of chat messages or a list of token ids, not {reprlib.repr(text)}."
    )


def _valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which tokenizers refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _chat_text(resources: Resources, turns: Messages, record: dict[str, Any], name: str, is_prompt: bool) -> str:
    def template(messages: Messages, /, **variables: Any) -> str:
        ending = {option: variables[option] for option in _ENDINGS if option in variables}
        if is_prompt and not ending:
            ending = _ending_of_prompt(messages[-1])
        return render_chat(resources.model.repository, messages, ending, **variables)

    with left_out.Counts() as counts:
        text = render_record(turns, record, template, from_arrow=False, counts=counts, where=name)
    if record:  # `render_record` has taken out what it uses
        raise BsfError(f"{name} has {listed(record)}. Put the template's options in a dict, `chat_template_kwargs`.")
    return text


def _ending_of_prompt(last_message: dict[str, Any]) -> dict[str, bool]:
    """Returns the option with which a chat ends where the assistant writes next."""
    if last_message["role"] != "assistant":
        return {"add_generation_prompt": True}
    if last_message.get("tool_calls"):
        raise BsfError("The model cannot go on with a message that calls a tool. Add the tool's result to the chat.")
    return {"continue_final_message": True}
