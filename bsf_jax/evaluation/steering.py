"""Moves a word along its family's curve, inside one block, and sees what the model then predicts."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis import Curve, Family
from bsf_jax.analysis.manifolds import Manifold
from bsf_jax.data.corpus import tokenize
from bsf_jax.errors import BsfError
from bsf_jax.lm import Edit, LanguageModel

_LONGEST_WALK = 6


def steer(
    model: LanguageModel, layer: int, manifold: Manifold, prompt: str, by: float, strength: float = 1, tokens: int = 20
) -> dict[str, str]:
    """Continues a prompt as it is, and with each of the family's words in it moved `by` members along the curve."""
    token_ids, places, members = _locate(model, manifold.family, prompt)
    moves = strength * Curve(manifold).move(members, members + by)

    def edit(residual: Float[np.ndarray, "2 T d"], _: np.ndarray) -> Float[np.ndarray, "2 T d"]:
        if residual.shape[1] > 1:  # the prompt, and not a new token
            residual[1, places] += moves
        return residual

    texts = model.repository.tokenizer.batch_decode(model.generate([token_ids] * 2, tokens, Edit(layer, edit)))
    return dict(zip(("plain", "steered"), texts, strict=True))


def measure_steering(
    model: LanguageModel, layer: int, manifold: Manifold, strength: float = 1, seed: int = 0
) -> dict[str, Any]:
    """Walks from each member to the one opposite, a member at a time, in each of the family's prompts.

    A move is as intended if the likeliest member is then the one that the model predicts when the prompt really holds
    the member walked to. It counts only where that differs from the prediction at the start.
    """
    family, answers = manifold.family, _first_tokens(model, manifold.labels)
    hits, divergences, trials = dict[str, list[np.ndarray]](), dict[str, list[np.ndarray]](), 0
    for prompt in tqdm(family.prompts, desc="Steering", unit="prompt", delay=2, leave=False):
        located = [_locate(model, family, prompt.replace("{}", label)) for label in manifold.labels]
        longest = max(len(token_ids) for token_ids, *_ in located)
        ids = np.array([np.pad(token_ids, (longest - len(token_ids), 0)) for token_ids, *_ in located])
        mask = np.array([np.arange(longest) >= longest - len(token_ids) for token_ids, *_ in located])
        words = np.arange(len(ids)), [longest - len(token_ids) + places[0] for token_ids, places, _ in located]
        residual = np.asarray(model.residual(ids, layer, mask))
        clean = np.asarray(model.logits(ids, mask, (layer, residual))[:, -1])
        predicted = clean[:, answers].argmax(1)
        for targets, moves in _walks(manifold, seed):
            counts = predicted[targets] != predicted
            trials += int(counts.sum())
            for name, move in moves.items():
                moved = residual.copy()
                moved[words] += strength * move
                logits = np.asarray(model.logits(ids, mask, (layer, moved))[:, -1])
                hits.setdefault(name, []).append((logits[:, answers].argmax(1) == predicted[targets])[counts])
                divergences.setdefault(name, []).append(_kl_elsewhere(clean, logits, answers))
    if not trials:
        raise BsfError(f"The model's predictions do not depend on the {family.name}, so no move can show.")
    ways = {
        name: {
            "as_intended": float(np.concatenate(hits[name]).mean()),
            "kl_elsewhere": float(np.mean(divergences[name])),
        }
        for name in hits
    }
    return {"trials": trials, "ways": ways}


def _walks(manifold: Manifold, seed: int) -> list[tuple[Int[np.ndarray, " m"], dict[str, Float[np.ndarray, "m d"]]]]:
    """For each step of the walk: where it has got to from each member, and the moves that should take it there."""
    curve, members, count, means = Curve(manifold), manifold.members, len(manifold.members), manifold.means
    starts, length = np.arange(count), min(count // 2, _LONGEST_WALK)
    senses = np.where(manifold.family.is_ring | (starts + length < count), 1, -1)
    random = np.linalg.qr(np.random.default_rng(seed).standard_normal(curve.basis.T.shape))[0].T
    chord, walks = curve.move(members, members[(starts + senses * length) % count]), []
    assert means is not None
    for step in range(1, length + 1):
        targets = (starts + senses * step) % count
        along = curve.move(members, members[targets])
        moves = {
            "curve": along,
            "straight line": chord * step / length,
            "random subspace": along @ curve.basis.T @ random,
        }
        walks.append((targets, moves | {"whole residual": means[targets] - means}))
    return walks


def _locate(model: LanguageModel, family: Family, prompt: str) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The prompt's tokens after BOS, the last token of each of the family's words in it, and their members."""
    encoding = tokenize(model.repository.tokenizer, [prompt], return_offsets_mapping=True)
    matches: list[re.Match[str]] = list(family.pattern.finditer(prompt))
    if not matches:
        raise BsfError(f"The prompt holds none of the {family.name}, such as {family.labels[0]!r}.")
    # The bytes of one character share its offsets, so count the tokens that start before each word's end.
    starts = [start for start, _ in encoding["offset_mapping"][0]]
    places = np.searchsorted(starts, [match.end() for match in matches])
    members = np.array([family.member_of[match[0]] for match in matches])
    return [model.repository.opening_token, *encoding["input_ids"][0]], places, members


def _first_tokens(model: LanguageModel, labels: Sequence[str]) -> list[int]:
    """Returns the token that each label opens with, after another word."""
    # A text's first word is spelled in its own way by SentencePiece, so each label follows a word.
    opening, *texts = tokenize(model.repository.tokenizer, ["is", *(f"is {label}" for label in labels)])["input_ids"]
    firsts = [ids[len(opening)] for ids in texts]
    if len(set(firsts)) < len(firsts):
        raise BsfError("Two members begin with the same token, so the next token cannot tell them apart. Use --prompt.")
    return firsts


def _kl_elsewhere(clean: Float[np.ndarray, "m V"], steered: Float[np.ndarray, "m V"], answers: list[int]) -> np.ndarray:
    """Between the predictions over every token that is not one of the family's."""
    before, after = (scipy.special.log_softmax(np.delete(each, answers, 1), 1) for each in (clean, steered))
    return (np.exp(before) * (before - after)).sum(1)
