"""Changes activations while the model runs, and compares what it then predicts and writes.

Only the difference is added to an activation, so the other blocks and the reconstruction's error stay as they were.
BOS is never changed. A masked token is steered like any other on which the block is silent.
"""

import dataclasses
import itertools
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import NO_BLOCKS, code_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import TextTokens, as_batch
from bsf_jax.lm import Edit

_SHOWN_TOKENS = 5  # of the likeliest next tokens, with and without the change
# A block holds only a part of a concept. At a strength of 1, the rest of the activation outweighs it.
_DEFAULT_STRENGTH = 3.0  # for a move of a few tokens
_DEFAULT_SHARE = 0.75  # the length of a move of every token, over an activation's distance from the mean
_MOST_DEFAULT_STRENGTH = 4.0
_WEAKENINGS = (0.75, 0.55, 0.4)  # multiply that default in turn, for as long as the text loops
_MOST_REPETITION = 0.25  # a steered text loops if its `_repetition` exceeds the plain text's by more than this

Move = Callable[[Float[np.ndarray, "N d"]], Float[np.ndarray, "N d"]]  # from activations to what is added to them


class Change(NamedTuple):
    """What to do to the activations."""

    description: str
    move: Move
    at: Any  # "all", "active", positions in the prompt, or a mask over it
    strength: float | None = 1.0  # multiplies the move; None chooses one that shows an effect
    is_removal: bool = False  # it has no strength, and can do nothing where the block is silent


class Sampling(NamedTuple):
    """How to continue the prompt."""

    tokens: int
    temperature: float = 0.0
    seed: int = 0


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
        count = checks.whole_number("count", count)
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


def block_move(resources: Resources, blocks: list[int], at: Any, shift: Callable[[np.ndarray], np.ndarray]) -> Move:
    """Returns the move that adds `shift(codes)` to the codes [N, b] of each of some blocks."""

    def move(activations: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N d"]:
        codes, _ = resources.encode(activations)
        added = np.zeros_like(activations)
        for block in blocks:
            is_changed = (codes.blocks == block).any(1) if _is_named(at, "active") else slice(None)
            added[is_changed] += resources.contribution(block, shift(code_of(codes, block)[is_changed]))
        return added

    return move


def intervene(resources: Resources, prompt: TextTokens, change: Change, sampling: Sampling) -> Steering:
    """Runs the model on a prompt twice, with the same random numbers: as it is, and with a change."""
    model = resources.model
    site = resources.site
    is_chosen = _chosen_positions(change.at, len(prompt.ids))
    tokens = as_batch(resources, [prompt.ids])
    text = slice(len(resources.delimiters.opening), None)
    model.check_site(site.layer, tokens.ids.size + sampling.tokens)

    clean = resources.activations(tokens)[0]
    if change.is_removal or _is_named(change.at, "active"):
        left_out.report(int((is_chosen & ~resources.dictionary.keeps(clean[text])).sum()), "token", NO_BLOCKS)
    moves = np.zeros_like(clean)
    moves[text] = change.move(clean[text]) * is_chosen[:, None]

    def continuation(strength: float) -> list[int]:
        calls = itertools.count()

        def add_moves(activations: Float[np.ndarray, "1 T d"], _token_ids: np.ndarray) -> Float[np.ndarray, "1 T d"]:
            if next(calls) == 0:  # the first call brings the prompt, and each later one brings a new token
                return activations + strength * moves
            return activations + strength * change.move(activations[0]) if isinstance(change.at, str) else activations

        if not sampling.tokens:
            return []
        edit = Edit(site.layer, add_moves, site.kind) if strength else None
        return model.generate(tokens.ids.tolist(), sampling.tokens, edit, sampling.temperature, sampling.seed)[0]

    plain = continuation(0)
    for strength in _strengths_to_try(resources, change, clean[text], moves[text]):
        steered = continuation(strength)
        if _repetition(steered) <= _repetition(plain) + _MOST_REPETITION:
            break

    both = np.stack([clean, clean + strength * moves])
    return Steering(
        description=change.description if change.is_removal else f"{change.description} at strength {strength:g}",
        strength=strength,
        tokens=prompt.strings,
        changed=(both[1] != clean)[text].any(1),
        plain=_text_after(resources, prompt, plain),
        steered=_text_after(resources, prompt, steered),
        log_probabilities=resources.predict(as_batch(resources, [prompt.ids] * 2), both),
        _resources=resources,
    )


def _strengths_to_try(
    resources: Resources, change: Change, activations: Float[np.ndarray, "T d"], moves: Float[np.ndarray, "T d"]
) -> list[float]:
    """Returns the strength that was given, or the default and then weaker ones.

    A few tokens can be moved far. A move of every token is sized by the prompt's activations, and may make text loop.
    """
    if change.strength is not None:
        return [change.strength]
    if not _is_named(change.at, "all"):
        return [_DEFAULT_STRENGTH]
    distances = np.linalg.norm(activations - resources.dictionary.normalization.mean, axis=1)
    kept = resources.dictionary.keeps(activations)
    usual_distance = np.median(distances[kept] if kept.any() else distances)
    usual_move = max(np.linalg.norm(moves, axis=1).mean(), 1e-30)
    strength = float(np.clip(_DEFAULT_SHARE * usual_distance / usual_move, 1, _MOST_DEFAULT_STRENGTH))
    return [round(factor * strength, 1) for factor in (1, *_WEAKENINGS)]


def _repetition(token_ids: list[int]) -> float:
    """Returns the share of a text's runs of three tokens that repeat an earlier run."""
    runs = list(zip(token_ids, token_ids[1:], token_ids[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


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


def _text_after(resources: Resources, prompt: TextTokens, new_ids: list[int]) -> str:
    """Decodes new tokens. Decoded alone, the first of them could lose its space, so they follow the prompt's last."""
    tokenizer = resources.model.repository.tokenizer
    last = int(prompt.ids[-1])
    alone, together = tokenizer.batch_decode([[last], [last, *new_ids]], clean_up_tokenization_spaces=False)
    return together.removeprefix(alone)
