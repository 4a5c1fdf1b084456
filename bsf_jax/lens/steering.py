"""Changes blocks' codes while the model runs, and compares what it then predicts and writes.

Only the difference is added to an activation, so the other blocks and the reconstruction's error stay as they were.
BOS and masked tokens are never changed.
"""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bsf_jax.errors import BsfError
from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import code_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import Tokens, with_bos
from bsf_jax.lm import Edit

_SHOWN_TOKENS = 5  # of the likeliest next tokens, with and without the change


class Change(NamedTuple):
    """What to do to some blocks."""

    description: str
    blocks: list[int]
    shift: Callable[[Float[np.ndarray, "N b"]], Float[np.ndarray, "N b"]]  # from a block's codes to what is added
    at: Any  # "all", "active", positions in the prompt, or a mask over it


class Sampling(NamedTuple):
    """How to continue the prompt."""

    tokens: int
    temperature: float
    seed: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Steering:
    """What the model does with a prompt, without and with a change to some blocks.

    Attributes:
        description: The change, in words.
        tokens: The prompt.
        changed: Which of those tokens were changed.
        plain: The continuation without the change.
        steered: The continuation with it.
        log_probabilities: For the token after the prompt: row 0 without the change, and row 1 with it.
    """

    description: str
    tokens: list[str]
    changed: Bool[np.ndarray, " T"]
    plain: str
    steered: str
    log_probabilities: Float[np.ndarray, "2 V"]
    _resources: Resources

    def probability(self, token: str | int) -> tuple[float, float]:
        """Returns the probability that a token, such as " April", comes next: without the change, and with it."""
        plain, steered = np.exp(self.log_probabilities[:, self._resources.token_id("token", token)]).tolist()
        return plain, steered

    def next_tokens(self, count: int = _SHOWN_TOKENS) -> list[tuple[str, float, float]]:
        """Returns the `count` likeliest next tokens of each run, each with its `probability`."""
        count = checks.whole_number("count", count, 1, 10**6)
        likeliest = np.argsort(-self.log_probabilities, axis=1)[:, :count]
        token_ids = dict.fromkeys([*likeliest[1].tolist(), *likeliest[0].tolist()])
        return [(self._resources.vocabulary[token], *self.probability(token)) for token in token_ids]

    def __repr__(self) -> str:
        lines = [f"{self.description}, on {self.changed.sum()} of the prompt's {len(self.tokens)} tokens."]
        if self.plain or self.steered:
            lines.append(f"Not steered: {self.plain!r}")
            lines.append(f"Steered:     {self.steered!r}")
        lines.append("The next token's probability, before and after:")
        lines.extend(f"  {token!r:<16} {plain:6.1%} -> {steered:6.1%}" for token, plain, steered in self.next_tokens())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        count = len(self.tokens)
        spans = display.spans(self.tokens, 0.6 * self.changed, np.full(count, display.ORANGE), ["changed"] * count)
        return display.html("steering", steering=self, spans=spans)


def intervene(resources: Resources, prompt: Tokens, change: Change, sampling: Sampling) -> Steering:
    """Runs the model on a prompt twice, with the same random numbers: as it is, and with a change."""
    model = resources.model
    site = resources.site
    is_chosen = _chosen_positions(change.at, len(prompt.ids))
    token_ids = with_bos(resources, prompt.ids)
    model.check_site(site.layer, len(token_ids) + sampling.tokens)

    clean = np.asarray(model.activations(token_ids[None], site.layer, site=site.kind))[0]
    edited = clean.copy()
    edited[1:] += _differences(resources, change, clean[1:]) * is_chosen[:, None]
    both = np.stack([clean, edited])
    logits = model.next_logits(np.stack([token_ids, token_ids]), replace=(site.layer, both), site=site.kind)

    def edit(activations: Float[np.ndarray, "1 T d"], _token_ids: np.ndarray) -> Float[np.ndarray, "1 T d"]:
        is_prompt = activations.shape[1] > 1  # later calls bring one new token each
        if is_prompt:
            return activations + (edited - clean)
        if isinstance(change.at, str):
            return activations + _differences(resources, change, activations[0])
        return activations

    def continuation(edit: Edit | None) -> str:
        if not sampling.tokens:
            return ""
        (new_ids,) = model.generate([token_ids.tolist()], sampling.tokens, edit, sampling.temperature, sampling.seed)
        return _text_after(resources, prompt, new_ids)

    return Steering(
        description=change.description,
        tokens=prompt.strings,
        changed=(edited != clean)[1:].any(1),
        plain=continuation(None),
        steered=continuation(Edit(site.layer, edit, site.kind)),
        log_probabilities=scipy.special.log_softmax(logits, axis=1),
        _resources=resources,
    )


def _differences(
    resources: Resources, change: Change, activations: Float[np.ndarray, "N d"]
) -> Float[np.ndarray, "N d"]:
    """Returns what the change adds to each activation."""
    codes, kept = resources.encode(activations)
    differences = np.zeros_like(activations)
    only_where_active = isinstance(change.at, str) and change.at == "active"
    for block in change.blocks:
        is_changed = (codes.blocks == block).any(1) if only_where_active else kept
        differences[is_changed] += resources.contribution(block, change.shift(code_of(codes, block)[is_changed]))
    return differences


def _chosen_positions(at: Any, count: int) -> Bool[np.ndarray, " T"]:
    """Returns which of a prompt's tokens the argument `at` allows to change."""
    if isinstance(at, str):
        if at not in ("all", "active"):
            raise BsfError(f"at must be 'all', 'active', positions in the prompt or a mask, not {reprlib.repr(at)}.")
        return np.ones(count, bool)
    given = list(at) if np.iterable(at) else [at]
    if np.iterable(at) and given and all(isinstance(each, bool | np.bool_) for each in given):
        if len(given) != count:
            raise BsfError(f"at is a mask of {len(given):,} tokens, and the prompt has {count:,}, without BOS.")
        return np.array(given)
    is_chosen = np.zeros(count, bool)
    for position in given:
        is_chosen[checks.whole_number("Each position of at", position, -count, count - 1)] = True
    return is_chosen


def _text_after(resources: Resources, prompt: Tokens, new_ids: list[int]) -> str:
    """Decodes new tokens. Decoded alone, the first of them could lose its space, so they follow the prompt's last."""
    tokenizer = resources.model.repository.tokenizer
    last = int(prompt.ids[-1])
    alone, together = tokenizer.batch_decode([[last], [last, *new_ids]], clean_up_tokenization_spaces=False)
    return together.removeprefix(alone)
