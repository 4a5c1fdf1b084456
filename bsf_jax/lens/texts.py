"""Turns what a user gives a lens into tokens: a string, a chat, or token ids."""

import logging
import numbers
import reprlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bsf_jax.data.chat import render_chat
from bsf_jax.errors import BsfError
from bsf_jax.formats.conversations import as_messages
from bsf_jax.formats.documents import StoredDocument
from bsf_jax.formats.spelling import Spelling
from bsf_jax.formats.text import Document
from bsf_jax.lens.resources import Resources

_log = logging.getLogger(__name__)
_MOST_CHARACTERS = 1_000_000  # in one call, since a reading keeps every token's activation in memory

# A string, a chat such as [{"role": "user", "content": "Hello"}], or token ids.
Text = str | Sequence[Mapping[str, Any]] | Sequence[int] | Int[np.ndarray, " T"]


class Tokens(NamedTuple):
    """One text's tokens, without BOS. Joined, the strings give the text."""

    ids: Int[np.ndarray, " T"]
    strings: list[str]


def is_one_text(value: Any) -> bool:
    """Tells one text from a list of texts. Anything that is neither counts as one, and `tokenize` refuses it."""
    return not _is_list(value) or (len(value) > 0 and isinstance(value[0], Mapping | numbers.Number))


def tokenize(resources: Resources, texts: Sequence[Text], name: str, is_prompt: bool = False) -> list[Tokens]:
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
        results.append(Tokens(tokenized.token_ids, spelling.at(slice(None))))
    return results


def tokenize_prompt(resources: Resources, prompt: Text) -> Tokens:
    """Tokenizes one prompt that the model is to go on from. It is never cut, since that would change the prediction."""
    if not is_one_text(prompt):
        raise BsfError(f"prompt must be one text or one chat, not {reprlib.repr(prompt)}.")
    (tokens,) = tokenize(resources, [prompt], "prompt", is_prompt=True)
    if not resources.model.predicts:
        raise BsfError(f"{resources.model.repository.name} does not predict the next token.")
    resources.model.check_site(resources.site.layer, len(tokens.ids) + 1)
    if 0 < resources.site.context_length <= len(tokens.ids):
        _log.warning(
            f"The prompt has {len(tokens.ids):,} tokens, and the dictionary was trained on windows of "
            f"{resources.site.context_length - 1}. It may describe the later tokens badly."
        )
    return tokens


def with_bos(resources: Resources, token_ids: Int[np.ndarray, " T"]) -> Int[np.ndarray, " T+1"]:
    """Returns the sequence that the model reads."""
    return np.append(resources.model.repository.opening_token, token_ids)


def _is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple)


def _document(resources: Resources, text: Any, name: str, is_prompt: bool) -> Document:
    if isinstance(text, str):
        return Document(_valid_unicode(str(text)), name, {})
    if _is_list(text) and len(text):
        if all(isinstance(message, Mapping) for message in text):
            return Document(_valid_unicode(_chat_text(resources, text, name, is_prompt)), name, {}, is_chat=True)
        if all(isinstance(token, numbers.Integral) for token in text):
            return Document("", name, {}, token_ids=np.asarray(text))
    raise BsfError(
        f"{name} must be a string, a list of chat messages or a list of token ids, not {reprlib.repr(text)}."
    )


def _valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which tokenizers refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _chat_text(resources: Resources, chat: Any, name: str, is_prompt: bool) -> str:
    messages = as_messages(chat, name)
    if not is_prompt:
        return render_chat(resources.model.repository, messages)
    # The template closes every turn. So put a mark where the assistant would write next, and cut the text there.
    mark = uuid.uuid4().hex
    answer = messages.pop() if messages[-1]["role"] == "assistant" else {"role": "assistant", "content": ""}
    marked = answer | {"content": answer["content"] + mark}
    return render_chat(resources.model.repository, [*messages, marked]).partition(mark)[0]
