"""Conversations as the text that a model's chat template makes of them."""

import jinja2

from bsf_jax.errors import BsfError
from bsf_jax.formats.text import Messages
from bsf_jax.lm.repository import Repository


def render_chat(repository: Repository, messages: Messages) -> str:
    """Without an opening BOS, since every window gets one."""
    tokenizer = repository.tokenizer
    if not tokenizer.chat_template:
        raise BsfError(f"It is a conversation, and {repository.name} has no chat template.")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False).removeprefix(tokenizer.bos_token or "")
    except jinja2.TemplateError as error:
        raise BsfError(f"The chat template of {repository.name} refuses it: {error}") from None
