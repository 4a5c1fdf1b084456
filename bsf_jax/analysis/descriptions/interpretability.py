"""Scores how interpretable blocks are with a sentence-embedding model, which needs no endpoint.

A block's "description" is the mean embedding of some tokens on which it fires. Another token is predicted to fire if
it is similar enough to that description. `trials.py` scores those predictions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis.blocks.axes import unit_length
from bsf_jax.analysis.descriptions.trials import DECILES, Items, draw_trials, pool_scores, score_trials
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError

Embed = Callable[[Sequence[str]], Float[np.ndarray, "n e"]]  # texts to vectors of length 1

_EXAMPLES = 2 * DECILES  # that make up a description
_BACKGROUND_TOKENS = 256  # random tokens of each half. Those on which a block is silent are its negatives.
_CONTEXT_TOKENS = 8


def score_interpretability(
    encoded: EncodedCorpus, embed: Embed, blocks: int | Sequence[int] = 100, per_decile: int = 2, seed: int = 0
) -> dict[str, Any]:
    """Scores whether the tokens on which a block fires can be told from others, on held-out documents.

    Args:
        encoded: Encoded text, from `load_codes`.
        embed: Turns texts into vectors of length 1. `bsf_jax.evaluation.embedder.load_embedder` gives one.
        blocks: How many blocks to draw at random, or their ids.
        per_decile: How many test tokens to take from each decile of activation.
        seed: Splits the documents, and draws the blocks and tokens.

    Returns:
        A row for each block under `blocks`, their balanced accuracy under `score`, and the control's under `shuffled`.

    >>> from bsf_jax.analysis.toy import toy_codes, toy_embed
    >>> result = score_interpretability(toy_codes(), toy_embed, blocks=4)
    >>> result["score"]["accuracy"], result["shuffled"]["accuracy"] < 0.5
    (1.0, True)
    """
    if per_decile < 1:
        raise BsfError(f"`per_decile` must be at least 1, and it is {per_decile}.")
    rng = np.random.default_rng(seed)
    in_first = encoded.in_first_half(seed)
    halves = [np.flatnonzero(encoded.codes.kept & is_in_half) for is_in_half in (in_first, ~in_first)]
    backgrounds = [rng.permutation(rows)[:_BACKGROUND_TOKENS] for rows in halves]
    background = np.concatenate(backgrounds)

    def find_tokens(block: int) -> tuple[Items, Items]:
        firing = encoded.firing(block)
        return firing.rows[np.argsort(firing.norms, kind="stable")], np.setdiff1d(background, firing.rows)

    trials = draw_trials(find_tokens, in_first, "tokens", encoded.num_blocks, blocks, per_decile, len(background), seed)
    examples = [each.active[np.unique(np.linspace(0, len(each.active) - 1, _EXAMPLES).astype(int))] for each in trials]
    embedded = np.unique(np.concatenate([background, *examples, *(trial.tests for trial in trials)]))
    vectors = _embed_tokens(encoded, embed, embedded)
    # What all tokens share says nothing about a block.
    vectors = unit_length(vectors - vectors[np.isin(embedded, backgrounds[0])].mean(0))

    def vectors_of(tokens: Items | int) -> Float[np.ndarray, "*n e"]:
        return vectors[np.searchsorted(embedded, tokens)]

    def predict(pairs: list[tuple[tuple[np.ndarray, float], int]]) -> list[bool]:
        return [vectors_of(token) @ direction > threshold for (direction, threshold), token in pairs]

    descriptions = [
        _describe(vectors_of(own), vectors_of(each.silent)) for own, each in zip(examples, trials, strict=True)
    ]
    rows = score_trials(trials, descriptions, predict)
    return pool_scores(rows, seed, {}) | {"blocks": rows}


def _embed_tokens(encoded: EncodedCorpus, embed: Embed, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n e"]:
    """Embeds tokens. Half of a vector stands for the token alone, and half for the text that ends with it."""
    starts = rows + 1 - np.minimum(encoded.codes.positions[rows], _CONTEXT_TOKENS)
    words = [token.strip() for token in encoded.labels.at(rows)]
    contexts = ["".join(encoded.tokens(slice(start, row + 1))) for start, row in zip(starts, rows, strict=True)]
    return np.hstack([embed_distinct(embed, words), embed_distinct(embed, contexts)])


def embed_distinct(embed: Embed, texts: Sequence[str]) -> Float[np.ndarray, "n e"]:
    """Returns a vector for each text. A text that is repeated is embedded once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    vectors = np.asarray(embed(list(places)))
    if vectors.ndim != 2 or len(vectors) != len(places):
        raise BsfError(f"`embed` must return a vector for each text. For {len(places)}, it gave shape {vectors.shape}.")
    return vectors[[places[text] for text in texts]]


def _describe(examples: Float[np.ndarray, "n e"], silent: Float[np.ndarray, "m e"]) -> tuple[np.ndarray, float]:
    """Returns the examples' mean direction, and the similarity to it that best parts them from the silent tokens."""
    description = unit_length(examples.sum(0))
    # Each example is compared with the mean of the others, since a held-out token will not be part of the mean.
    firing = np.einsum("ne,ne->n", examples, unit_length(examples.sum(0) - examples))
    others = silent @ description
    levels = np.unique(np.concatenate([firing, others]))
    thresholds = np.append((levels[:-1] + levels[1:]) / 2, levels[-1])
    accuracies = (firing > thresholds[:, None]).mean(1) + (others <= thresholds[:, None]).mean(1)
    return description, float(thresholds[accuracies.argmax()])
