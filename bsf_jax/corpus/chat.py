"""Conversations as the text that a model's chat template makes of them."""

import contextlib
import datetime
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from bsf_jax.errors import BsfError
from bsf_jax.lm.repository import Repository
from bsf_jax.readers.conversations import Messages, RefusedChat, is_parts, with_decoded_arguments, with_text_content

# The date that templates see, which must never change: documents are recognised by their text.
# It is the one that Llama 3.1's template prints when it has no clock.
TODAY = datetime.datetime(2024, 7, 26)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDefFgGhHIjklmMpPrRSTuUVwWxXyYzZ"]
_REPLACEMENTS = "".join(f".replace({directive!r}, {TODAY.strftime(directive)!r})" for directive in _DIRECTIVES)
# Transformers lets no function into a template, so a macro hides its `strftime_now`. Jinja drops the last line end.
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


def render_chat(
    repository: Repository, messages: Messages, ending: Mapping[str, bool] | None = None, /, **variables: Any
) -> str:
    """Returns the text of `apply_chat_template`.

    `ending` may set that function's `add_generation_prompt` and `continue_final_message`.

    The template gets the messages as they are, if it can take them. If not, it gets each content as one string,
    and after that each tool call's arguments as a dict. `variables` are such as `tools`.
    """
    if not repository.tokenizer.chat_template:
        raise BsfError(f"It is a conversation, and {repository.name} has no chat template.")
    # A record may set a template's variables, but not the function's own options, such as another template.
    reserved = _parameters(type(repository.tokenizer).apply_chat_template) - {"tools", "documents"}
    options = {name: value for name, value in variables.items() if name not in reserved}
    options |= ending or {}
    render = functools.partial(_render, repository, options)
    as_text = [with_text_content(message) for message in messages]
    with contextlib.suppress(BsfError):
        if as_text != messages and _reads_parts(render, messages):
            return render(messages)
    with contextlib.suppress(BsfError):
        return render(as_text)
    return render([with_decoded_arguments(message) for message in as_text])


def _reads_parts(render: Callable[[Messages], str], messages: Messages) -> bool:
    """A template that expects a string may not fail on a list of parts. It may print the list, or nothing."""
    with_parts = sum(is_parts(message.get("content")) for message in messages)
    if not with_parts:
        return True
    part = {"type": "text", "text": "bsfpart"}
    text = render(
        [message | {"content": [part]} if is_parts(message.get("content")) else message for message in messages]
    )
    return text.count(part["text"]) >= with_parts and str(part) not in text


def _render(repository: Repository, options: dict[str, Any], messages: Messages) -> str:
    tokenizer = repository.tokenizer
    try:
        template = tokenizer.get_chat_template(tools=options.get("tools"))
        if "strftime_now" in template:
            template = _STOPPED_CLOCK + template
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise RefusedChat(f"The chat template of {repository.name} refuses it: {error}") from None


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
