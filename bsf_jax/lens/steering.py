"""Changes blocks' codes while the model runs, and compares what it then predicts and writes.

Only the difference is added to an activation, so the other blocks and the reconstruction's error stay as they were.
BOS is never changed. A masked token is steered like any other on which the block is silent.
"""

import dataclasses
import itertools
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import NO_BLOCKS, code_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import Tokens, with_opening
from bsf_jax.lm import Edit

_SHOWN_TOKENS = 5  # of the likeliest next tokens, with and without the change
# A block holds only a part of a concept. At a strength of 1, the rest of the activation outweighs it.
_DEFAULT_STRENGTH = 3.0  # for a move of a few tokens
# By default, a move of every token has this share of an activation's distance from the mean. More makes text loop.
_DEFAULT_SHARE = 0.75
_MOST_DEFAULT_STRENGTH = 4.0


class Change(NamedTuple):
    """What to do to some blocks."""

    description: str  # {strength} stands for the strength that is used
    blocks: list[int]
    shift: Callable[[Float[np.ndarray, "N b"]], Float[np.ndarray, "N b"]]  # from a block's codes to what is added
    at: Any  # "all", "active", positions in the prompt, or a mask over it
    strength: float | None = 1.0  # multiplies the shift; None chooses one that shows an effect
    is_removal: bool = False  # it can do nothing where the block is silent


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
        strength: What the move was multiplied by.
        tokens: The prompt.
        changed: Which of those tokens were changed.
        plain: The continuation without the change.
        steered: The continuation with it.
        log_probabilities: For the token after the prompt: row 0 without the change, and row 1 with it.
    """

    description: str
    strength: float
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
    token_ids = with_opening(resources, prompt.ids)
    text = slice(len(resources.delimiters.opening), None)
    model.check_site(site.layer, len(token_ids) + sampling.tokens)

    clean = np.asarray(model.activations(token_ids[None], site.layer, site=site.kind))[0]
    kept = resources.dictionary.keeps(clean[text])
    if change.is_removal or _is_named(change.at, "active"):
        left_out.report(int((is_chosen & ~kept).sum()), "token", NO_BLOCKS)
    moves = _differences(resources, change, clean[text]) * is_chosen[:, None]
    strength = change.strength
    if strength is None:
        strength = _default_strength(resources, change.at, clean[text], moves)
    edited = clean.copy()
    edited[text] += strength * moves
    both = np.stack([clean, edited])
    logits = model.next_logits(np.stack([token_ids, token_ids]), replace=(site.layer, both), site=site.kind)

    calls = itertools.count()

    def edit(activations: Float[np.ndarray, "1 T d"], _token_ids: np.ndarray) -> Float[np.ndarray, "1 T d"]:
        is_prompt = next(calls) == 0  # later calls bring one new token each
        if is_prompt:
            return activations + (edited - clean)
        if isinstance(change.at, str):
            return activations + strength * _differences(resources, change, activations[0])
        return activations

    def continuation(edit: Edit | None) -> str:
        if not sampling.tokens:
            return ""
        (new_ids,) = model.generate([token_ids.tolist()], sampling.tokens, edit, sampling.temperature, sampling.seed)
        return _text_after(resources, prompt, new_ids)

    return Steering(
        description=change.description.format(strength=strength),
        strength=strength,
        tokens=prompt.strings,
        changed=(edited != clean)[text].any(1),
        plain=continuation(None),
        steered=continuation(Edit(site.layer, edit, site.kind)),
        log_probabilities=scipy.special.log_softmax(logits, axis=1),
        _resources=resources,
    )


def _default_strength(
    resources: Resources, at: Any, activations: Float[np.ndarray, "T d"], moves: Float[np.ndarray, "T d"]
) -> float:
    """Returns a strength that usually changes the prediction, and leaves the text readable. It is at least 1.

    A few tokens can be moved far. A move of every token is sized by the prompt's activations.
    """
    if not _is_named(at, "all"):
        return _DEFAULT_STRENGTH
    distances = np.linalg.norm(activations - resources.dictionary.normalization.mean, axis=1)
    kept = resources.dictionary.keeps(activations)
    usual_distance = np.median(distances[kept] if kept.any() else distances)
    usual_move = max(np.linalg.norm(moves, axis=1).mean(), 1e-30)
    strength = float(_DEFAULT_SHARE * usual_distance / usual_move)
    return round(min(max(strength, 1.0), _MOST_DEFAULT_STRENGTH), 1)


def _differences(
    resources: Resources, change: Change, activations: Float[np.ndarray, "N d"]
) -> Float[np.ndarray, "N d"]:
    """Returns what the change adds to each activation, at a strength of 1."""
    codes, _ = resources.encode(activations)
    differences = np.zeros_like(activations)
    for block in change.blocks:
        is_changed = (codes.blocks == block).any(1) if _is_named(change.at, "active") else slice(None)
        differences[is_changed] += resources.contribution(block, change.shift(code_of(codes, block)[is_changed]))
    return differences


def _is_named(at: Any, name: str) -> bool:
    """Returns whether the argument `at`, which may be an array, is this word."""
    return isinstance(at, str) and at == name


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
