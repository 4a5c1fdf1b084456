"""The one place that decides what opens and closes a window, what separates documents, and what is padding."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from bsf_jax.corpus.chat import render_chat
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import UNRECORDED, Delimiters, KnownDelimiters
from bsf_jax.formats.windows import runs_of
from bsf_jax.lm.repository import Repository

# Some tokenizers have these tokens, and do not declare what they are for.
_PADDING_NAMES = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>")
_SEPARATOR_NAMES = ("<|endoftext|>", "<|end_of_text|>")
_TRIAL_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user", "assistant")]


def delimiters_of(repository: Repository, recorded: KnownDelimiters = None) -> Delimiters:
    """Returns the tokens that the model reads around each window. `recorded` is from the site of earlier work.

    They are those that `tokenizer(text)` adds. If it adds none, BOS opens the window all the same, so that the
    attention sink of position 0 does not fall on the text.
    """
    if isinstance(recorded, Delimiters):
        return recorded
    tokenizer = repository.tokenizer
    if recorded == UNRECORDED:  # the rule of versions 0.1 and 0.2
        declared = tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id
        return Delimiters(opening=(next(token for token in declared if token is not None),))
    encoded = tokenizer("a", return_special_tokens_mask=True)
    text = np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0))
    if len(text) and len(text) < len(encoded["input_ids"]):
        return Delimiters(tuple(encoded["input_ids"][: text[0]]), tuple(encoded["input_ids"][text[-1] + 1 :]))
    return Delimiters(opening=(_bos_of(repository),))


class SpecialTokens:
    """The roles of a model's special tokens. In a row of ids, a token's role follows from the mask and its position."""

    def __init__(self, repository: Repository):
        self.delimiters = delimiters_of(repository)
        self._repository = repository
        self._tokenizer = repository.tokenizer
        self.pad_ids = sorted({self._tokenizer.pad_token_id, *_named(self._tokenizer, _PADDING_NAMES)} - {None})

    @functools.cached_property
    def separators(self) -> dict[str, int]:
        """The tokens that stand between documents, by their text. Those that stand between a chat's turns do not."""
        named = _named(self._tokenizer, _SEPARATOR_NAMES)
        ids = {self._tokenizer.bos_token_id, self._tokenizer.eos_token_id, *self.delimiters.opening[:1], *named}
        # A closing token, such as BERT's [SEP], also stands between the two texts of a pair.
        by_text = {self._tokenizer.convert_ids_to_tokens(i): i for i in ids - {None, *self.delimiters.closing}}
        return {text: token for text, token in sorted(by_text.items()) if not _is_inside_chats(self._repository, text)}

    def is_padding(self, token_ids: Int[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
        """Returns which ids are padding, in a row that has no attention mask."""
        is_eos = token_ids == self._tokenizer.eos_token_id
        is_pad = np.isin(token_ids, self.pad_ids)
        # EOS pads too, and so may a separator. Between the first and the last token of the text, they do not.
        is_padding = ~_from_first_to_last(~(is_pad | is_eos))
        is_padding |= is_pad & ~is_eos & ~np.isin(token_ids, list(self.separators.values()))
        # One EOS straight after the text belongs to it.
        is_padding[1:] &= ~(is_eos[1:] & ~is_padding[:-1])
        return is_padding

    def between_delimiters(self, token_ids: Int[np.ndarray, " T"]) -> slice:
        """Returns where the text lies in some ids, without the delimiters that every window gets anyway."""
        opening, closing = self.delimiters
        start = 0
        while start < len(token_ids) and token_ids[start] in opening:
            start += 1
        stop = len(token_ids)
        while stop > start and token_ids[stop - 1] in closing:
            stop -= 1
        return slice(start, stop)

    def delimiters_around(self, rows: Sequence[Int[np.ndarray, " T"]]) -> Delimiters:
        """Returns the model's delimiters, without those that most of these rows of ids lack."""

        opening, closing = self.delimiters
        # BOS may be the padding token too, so a row's start runs to the first token that cannot be padding.
        starts = [row[: self.is_padding(row).cumprod().sum() + len(opening)] for row in rows]
        return Delimiters(_if_in_most(opening, starts), _if_in_most(closing, rows))

    def documents_in(self, token_ids: Int[np.ndarray, " T"], has_mask: bool) -> list[Int[np.ndarray, " n"]]:
        """Returns the positions of each document's tokens in a row of ids.

        With `has_mask`, an attention mask has already taken out the padding, so no id that is left counts as such.
        """
        is_text = ~np.isin(token_ids, list(self.separators.values()))
        if not has_mask:
            is_text &= ~self.is_padding(token_ids)
        runs = runs_of(np.flatnonzero(is_text))
        return list(filter(len, (run[self.between_delimiters(token_ids[run])] for run in runs)))


def _if_in_most(tokens: tuple[int, ...], rows: Sequence[Int[np.ndarray, " T"]]) -> tuple[int, ...]:
    count = sum(np.isin(tokens, row).all() for row in rows)
    return tokens if 2 * count > len(rows) else ()


def _bos_of(repository: Repository) -> int:
    """Returns BOS, or the token that stands in for it. Qwen's tokenizers declare none, and their EOS ends a turn."""
    tokenizer = repository.tokenizer
    if tokenizer.bos_token_id is not None:
        return tokenizer.bos_token_id
    configs = repository.config.get_text_config(), repository.config
    candidates = [getattr(config, "bos_token_id", None) for config in configs]
    candidates += [*_named(tokenizer, _SEPARATOR_NAMES), tokenizer.cls_token_id, tokenizer.eos_token_id]
    for token in candidates:
        # A config that names no BOS still has its class's default, which may be any token.
        if token is not None and token in tokenizer.added_tokens_decoder:
            return token
    raise BsfError(f"{repository.name} declares neither a BOS nor an EOS token to open a window with.")


def _is_inside_chats(repository: Repository, token: str) -> bool:
    if not repository.tokenizer.chat_template:
        return False
    try:
        chat = render_chat(repository, _TRIAL_CHAT)
    except BsfError:
        return True  # it cannot be told, and a token that is no separator is read as transformers reads it
    return token in chat.strip().removeprefix(token).removesuffix(token)


def _named(tokenizer: Any, names: tuple[str, ...]) -> list[int]:
    added = tokenizer.get_added_vocab()
    return [added[name] for name in names if name in added]


def _from_first_to_last(flags: Bool[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
    return np.logical_or.accumulate(flags) & np.logical_or.accumulate(flags[::-1])[::-1]
