"""Steering along a manifold: moves a word's activation along its family's curve, and sees what the model predicts.

A family is a list of words in a natural order, such as the months, and each word is a member. In shapes, m is the
number of members.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis import Curve, Family
from bsf_jax.analysis.manifolds.search import Manifold
from bsf_jax.errors import BsfError
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.steering import Change, Sampling, Steering, intervene
from bsf_jax.lens.texts import TextTokens, as_batch, tokenize, tokenize_prompt

_DEFAULT_LENGTH = 1.25  # of a move inside the block, as a multiple of the members' difference in all dimensions
_MOST_DEFAULT_STRENGTH = 6.0
_MOST_STEPS = 6  # of one walk along the curve


def default_strength(manifold: Manifold) -> float:
    """Returns a strength at which a move inside the block usually changes the prediction, and does not go much further.

    A block holds only a part of the members' differences, so at a strength of 1 the rest still names the old member.
    The less it holds, the greater the strength.

    >>> from bsf_jax.analysis import FAMILIES, find_manifold, toy_codes
    >>> default_strength(find_manifold(toy_codes(), FAMILIES["months"]))  # this block holds all of them
    1.25
    """
    curve = Curve(manifold)
    inside = max(float(np.linalg.norm(curve.at(manifold.members))), 1e-30)
    ratio = np.linalg.norm(curve.means - curve.means.mean(0)) / inside
    return round(min(float(_DEFAULT_LENGTH * ratio), _MOST_DEFAULT_STRENGTH), 2)


def steer(resources: Resources, manifold: Manifold, prompt: str, by: float, strength: float, tokens: int) -> Steering:
    """Continues a prompt twice: as it is, and with each of the family's words moved `by` members along the curve."""
    tokenized = tokenize_prompt(resources, prompt)
    positions, members = _find_words(manifold.family, tokenized)
    if not manifold.family.is_ring:
        _check_on_line(manifold, members, by)
    moves = np.zeros((len(tokenized.ids), manifold.basis.shape[1]), np.float32)
    moves[positions] = Curve(manifold).move(members, members + by)
    description = f"The {manifold.family.name} moved by {by:g} in block {','.join(map(str, manifold.blocks))}"
    return intervene(resources, tokenized, Change(description, lambda _: moves, positions, strength), Sampling(tokens))


def measure_steering(resources: Resources, manifold: Manifold, strength: float | None = None) -> dict[str, Any]:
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
    member_tokens = _first_tokens(resources, manifold.labels)
    steps = list(_walk(manifold))
    block_strength = default_strength(manifold) if strength is None else strength
    whole_strength = 1 if strength is None else strength
    trials = 0
    successes: dict[str, int] = defaultdict(int)
    divergences: dict[str, list[np.ndarray]] = defaultdict(list)

    for template in tqdm(family.prompts, desc="Steering", unit="prompt", delay=2, leave=False):
        prompts = tokenize(resources, [template.replace("{}", label) for label in manifold.labels], "prompt")
        word_positions = [len(resources.delimiters.opening) + _find_words(family, each)[0][0] for each in prompts]
        tokens = as_batch(resources, [each.ids for each in prompts])
        activations = resources.activations(tokens)
        clean = resources.predict(tokens, activations)
        clean_answers = clean[:, member_tokens].argmax(1)

        for destinations, moves in steps:
            intended = clean_answers[destinations]
            is_trial = intended != clean_answers
            trials += int(is_trial.sum())
            for way, move in moves.items():
                moved = activations.copy()
                factor = whole_strength if way == "whole residual" else block_strength
                moved[np.arange(len(prompts)), word_positions] += factor * move
                steered = resources.predict(tokens, moved)
                answers = steered[:, member_tokens].argmax(1)
                successes[way] += int((answers == intended)[is_trial].sum())
                divergences[way].append(_kl_without(member_tokens, clean, steered))

    if not trials:
        raise BsfError(f"The model gives the same answer for all the {family.name}, so steering cannot be measured.")
    ways = {
        way: {"as_intended": successes[way] / trials, "kl_elsewhere": float(np.mean(divergences[way]))}
        for way in successes
    }
    return {"trials": trials, "ways": ways}


def _walk(manifold: Manifold) -> Iterator[tuple[Int[np.ndarray, " m"], dict[str, Float[np.ndarray, "m d"]]]]:
    """Walks from each member towards the one opposite. Yields the members reached, and each way of moving there."""
    curve = Curve(manifold)
    members = manifold.members
    starts = np.arange(len(members))
    length = min(len(members) // 2, _MOST_STEPS)
    # On a line, a walk that would pass the last member goes backwards.
    headings = np.where(manifold.family.is_ring | (starts + length < len(members)), 1, -1)
    ends = (starts + headings * length) % len(members)
    chords = curve.move(members, members[ends])
    noise = np.random.default_rng(0).standard_normal(curve.basis.T.shape)
    random_basis = np.linalg.qr(noise).Q.T

    for distance in range(1, length + 1):
        destinations = (starts + headings * distance) % len(members)
        along_curve = curve.move(members, members[destinations])
        moves = {
            "curve": along_curve,
            "straight line": chords * distance / length,
            "random subspace": along_curve @ curve.basis.T @ random_basis,
            "whole residual": curve.means[destinations] - curve.means,
        }
        yield destinations, moves


def _find_words(family: Family, prompt: TextTokens) -> tuple[Int[np.ndarray, " words"], Int[np.ndarray, " words"]]:
    """Returns the position of the last token of each of the family's words in a prompt, and which member it is."""
    matches = list(family.matches_in("".join(prompt.strings)))
    if not matches:
        raise BsfError(f"The prompt holds none of the {family.name}, such as {family.labels[0]!r}.")
    token_ends = np.cumsum([len(token) for token in prompt.strings])
    positions = np.searchsorted(token_ends, [match.end() for match in matches])
    return positions, np.array([family.member_of[match[0]] for match in matches])


def _check_on_line(manifold: Manifold, members: Int[np.ndarray, " words"], by: float) -> None:
    """Refuses a move that starts or ends beyond the ends of a line, where there is no curve to follow."""
    for member in members:
        if min(member, member + by) < manifold.members[0] or max(member, member + by) > manifold.members[-1]:
            raise BsfError(
                f"{manifold.family.labels[member]!r} cannot be moved by {by:g}: the {manifold.family.name} are a line "
                f"from {manifold.labels[0]!r} to {manifold.labels[-1]!r}. "
                "If the last member of your file leads back to the first, add --ring."
            )


def _first_tokens(resources: Resources, labels: Sequence[str]) -> list[int]:
    """Returns the first token of each label, as it is spelled in the middle of a sentence."""
    # SentencePiece spells a text's first word differently, so each label is put after the word "is".
    prefix, *texts = tokenize(resources, ["is", *(f"is {label}" for label in labels)], "family")
    first_tokens = [int(text.ids[len(prefix.ids)]) for text in texts]
    if len(set(first_tokens)) < len(first_tokens):
        raise BsfError("Two members begin with the same token, so the next token cannot tell them apart. Use --prompt.")
    return first_tokens


def _kl_without(
    tokens: list[int], clean: Float[np.ndarray, "m V"], steered: Float[np.ndarray, "m V"]
) -> Float[np.ndarray, " m"]:
    """Returns KL(clean || steered), after `tokens` are removed from both distributions."""
    clean = scipy.special.log_softmax(np.delete(clean, tokens, axis=1), axis=1)
    steered = scipy.special.log_softmax(np.delete(steered, tokens, axis=1), axis=1)
    return (np.exp(clean) * (clean - steered)).sum(1)
