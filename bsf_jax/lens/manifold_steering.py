"""Steering along a manifold: moves a word's activation along its family's curve, and sees what the model predicts.

A family is a list of words in a natural order, such as the months, and each word is a member. In shapes, m is the
number of members.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.analysis import Curve, Family
from bsf_jax.analysis.manifolds.search import Manifold
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.tokenizer import tokenizer_of
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Site
from bsf_jax.lm import Edit, LanguageModel

_DEFAULT_LENGTH = 1.25  # of a move inside the block, as a multiple of the members' difference in all dimensions
_MOST_DEFAULT_STRENGTH = 6.0
_MOST_STEPS = 6  # of one walk along the curve


class _Prompt(NamedTuple):
    """A tokenized prompt, and the family's words in it."""

    token_ids: list[int]  # BOS, or its like, comes first
    word_positions: Int[np.ndarray, " words"]  # of each word's last token
    members: Int[np.ndarray, " words"]


class _Step(NamedTuple):
    """One step of the walks that start from each member."""

    destinations: Int[np.ndarray, " m"]  # the member that each walk has reached
    moves: dict[str, Float[np.ndarray, "m d"]]  # for each way of steering, what it adds to the activation


def default_strength(manifold: Manifold) -> float:
    """Returns a strength at which a move inside the block usually changes the prediction, and does not go much further.

    A block holds only a part of the members' differences, so at a strength of 1 the rest still names the old member.
    The less it holds, the greater the strength.

    >>> from bsf_jax.analysis import FAMILIES, find_manifold, toy_codes
    >>> default_strength(find_manifold(toy_codes(), FAMILIES["months"]))  # this block holds all of them
    1.25
    """
    inside = Curve(manifold).at(manifold.members)
    means = manifold.means
    assert means is not None  # `Curve` has checked it
    ratio = np.linalg.norm(means - means.mean(0)) / max(float(np.linalg.norm(inside)), 1e-30)
    return round(min(float(_DEFAULT_LENGTH * ratio), _MOST_DEFAULT_STRENGTH), 2)


def steer(
    model: LanguageModel, site: Site, manifold: Manifold, prompt: str, by: float, strength: float, tokens: int = 20
) -> dict[str, str]:
    """Continues a prompt twice: as it is, and with each of the family's words moved along the curve.

    Args:
        model: The language model that the dictionary reads.
        site: Where the dictionary reads it.
        manifold: The family, and the block that holds it.
        prompt: Text that holds at least one member.
        by: How many members to move each word. With months, 2 moves March to May.
        strength: Multiplies each move.
        tokens: The most tokens to generate.

    Returns:
        The two continuations, under "plain" and "steered".
    """
    token_ids, word_positions, members = _find_words(model, site, manifold.family, prompt)
    moves = strength * Curve(manifold).move(members, members + by)
    calls = itertools.count()

    def move_words(activations: Float[np.ndarray, "2 T d"], _token_ids: np.ndarray) -> Float[np.ndarray, "2 T d"]:
        is_prompt = next(calls) == 0  # later calls bring one new token each
        if is_prompt:
            activations[1, word_positions] += moves
        return activations

    continuations = model.generate([token_ids, token_ids], tokens, Edit(site.layer, move_words, site.kind))
    plain, steered = model.repository.tokenizer.batch_decode(continuations)
    return {"plain": plain, "steered": steered}


def measure_steering(
    model: LanguageModel, site: Site, manifold: Manifold, strength: float | None = None, seed: int = 0
) -> dict[str, Any]:
    """Measures how often steering changes a prediction as intended, and how much it disturbs other tokens.

    Each member is put into each of the family's prompts, and is then moved along the curve, one member further at each
    step. Say that March is moved to May. The move works if the model then prefers the month that it prefers when the
    prompt really says May. It is a trial only if the model's answers for March and for May differ.

    `strength` multiplies every move. By default the whole residual's move, which leaves nothing out, is not multiplied.

    Returns:
        The number of "trials". Under "ways", for the curve and for three baselines: the share of trials that went
        "as_intended", and "kl_elsewhere", the mean KL divergence over the tokens outside the family.
    """
    family = manifold.family
    member_tokens = _first_tokens(model, manifold.labels)
    steps = list(_walk(manifold, seed))
    block_strength = default_strength(manifold) if strength is None else strength
    whole_strength = 1 if strength is None else strength
    trials = 0
    successes: dict[str, int] = defaultdict(int)
    divergences: dict[str, list[np.ndarray]] = defaultdict(list)

    for template in tqdm(family.prompts, desc="Steering", unit="prompt", delay=2, leave=False):
        prompts = [_find_words(model, site, family, template.replace("{}", label)) for label in manifold.labels]
        token_ids, mask, word_positions = _pad_on_the_left(prompts)
        activations = np.asarray(model.activations(token_ids, site.layer, mask, site.kind))
        clean_logits = model.next_logits(token_ids, mask, (site.layer, activations), site.kind)
        clean_answers = clean_logits[:, member_tokens].argmax(1)

        for step in steps:
            intended = clean_answers[step.destinations]
            is_trial = intended != clean_answers
            trials += int(is_trial.sum())
            for way, move in step.moves.items():
                moved = activations.copy()
                factor = whole_strength if way == "whole residual" else block_strength
                moved[np.arange(len(prompts)), word_positions] += factor * move
                logits = model.next_logits(token_ids, mask, (site.layer, moved), site.kind)
                answers = logits[:, member_tokens].argmax(1)
                successes[way] += int((answers == intended)[is_trial].sum())
                divergences[way].append(_kl_without(member_tokens, clean_logits, logits))

    if not trials:
        raise BsfError(f"The model gives the same answer for all the {family.name}, so steering cannot be measured.")
    ways = {
        way: {"as_intended": successes[way] / trials, "kl_elsewhere": float(np.mean(divergences[way]))}
        for way in successes
    }
    return {"trials": trials, "ways": ways}


def _walk(manifold: Manifold, seed: int) -> Iterator[_Step]:
    """Yields the steps of a walk from each member towards the member opposite it."""
    curve = Curve(manifold)
    members = manifold.members
    means = manifold.means
    assert means is not None  # `Curve` has checked it
    starts = np.arange(len(members))
    length = min(len(members) // 2, _MOST_STEPS)
    # On a line, a walk that would pass the last member goes backwards.
    headings = np.where(manifold.family.is_ring | (starts + length < len(members)), 1, -1)
    ends = (starts + headings * length) % len(members)
    chords = curve.move(members, members[ends])
    noise = np.random.default_rng(seed).standard_normal(curve.basis.T.shape)
    random_basis = np.linalg.qr(noise).Q.T

    for distance in range(1, length + 1):
        destinations = (starts + headings * distance) % len(members)
        along_curve = curve.move(members, members[destinations])
        moves = {
            "curve": along_curve,
            "straight line": chords * distance / length,
            "random subspace": along_curve @ curve.basis.T @ random_basis,
            "whole residual": means[destinations] - means,
        }
        yield _Step(destinations, moves)


def _find_words(model: LanguageModel, site: Site, family: Family, text: str) -> _Prompt:
    """Tokenizes a prompt, and finds the family's words in it."""
    matches = list(family.pattern.finditer(text))
    if not matches:
        raise BsfError(f"The prompt holds none of the {family.name}, such as {family.labels[0]!r}.")
    (encoding,) = tokenizer_of(model.repository).encode([text])
    if encoding.offsets is None:
        raise BsfError(f"The tokenizer of {model.repository.name} does not say where its tokens lie in a text.")
    opening = delimiters_of(model.repository, site.delimiters).opening
    token_starts = [start for start, _ in encoding.offsets]
    # A word's last token is the last one that starts before the word's end.
    word_positions = len(opening) + np.searchsorted(token_starts, [match.end() for match in matches]) - 1
    members = np.array([family.member_of[match[0]] for match in matches])
    return _Prompt([*opening, *encoding.token_ids.tolist()], word_positions, members)


def _pad_on_the_left(
    prompts: Sequence[_Prompt],
) -> tuple[Int[np.ndarray, "m T"], Bool[np.ndarray, "m T"], Int[np.ndarray, " m"]]:
    """Returns one batch: its token ids, its mask, and the position of the family's first word in each row."""
    lengths = np.array([len(prompt.token_ids) for prompt in prompts])
    paddings = lengths.max() - lengths
    mask = np.arange(lengths.max()) >= paddings[:, None]
    token_ids = np.zeros(mask.shape, int)
    token_ids[mask] = np.concatenate([prompt.token_ids for prompt in prompts])
    return token_ids, mask, paddings + [prompt.word_positions[0] for prompt in prompts]


def _first_tokens(model: LanguageModel, labels: Sequence[str]) -> list[int]:
    """Returns the first token of each label, as it is spelled in the middle of a sentence."""
    # SentencePiece spells a text's first word differently, so each label is put after the word "is".
    texts = ["is", *(f"is {label}" for label in labels)]
    prefix, *sequences = (encoding.token_ids.tolist() for encoding in tokenizer_of(model.repository).encode(texts))
    first_tokens = [token_ids[len(prefix)] for token_ids in sequences]
    if len(set(first_tokens)) < len(first_tokens):
        raise BsfError("Two members begin with the same token, so the next token cannot tell them apart. Use --prompt.")
    return first_tokens


def _kl_without(
    tokens: list[int], clean_logits: Float[np.ndarray, "m V"], steered_logits: Float[np.ndarray, "m V"]
) -> Float[np.ndarray, " m"]:
    """Returns KL(clean || steered), after `tokens` are removed from both distributions."""
    clean = scipy.special.log_softmax(np.delete(clean_logits, tokens, axis=1), axis=1)
    steered = scipy.special.log_softmax(np.delete(steered_logits, tokens, axis=1), axis=1)
    return (np.exp(clean) * (clean - steered)).sum(1)
