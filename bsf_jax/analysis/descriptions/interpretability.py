"""Scores how interpretable blocks are with a sentence-embedding model, which needs no endpoint.

A block's "description" is the mean embedding of some tokens on which it fires, from half of the documents. A token
of the other half is predicted to fire if it is similar enough to that description. The score is the balanced accuracy
of those predictions, for each decile of activation. The control gives each block another block's description.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.blocks.axes import unit
from bsf_jax.analysis.descriptions.deciles import DECILES, block_scores, draw_trials, pool_scores
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError

Embed = Callable[[Sequence[str]], Float[np.ndarray, "n e"]]  # texts to vectors of length 1

_EXAMPLES = 2 * DECILES  # that make up a description
_BACKGROUND_TOKENS = 256  # random tokens of each half. Those on which a block is silent are its negatives.
_CONTEXT_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The rows with which one block is described and tested."""

    block: int
    examples: Int[np.ndarray, " n"]  # from the first half, spread evenly over the block's activations
    silent_examples: Int[np.ndarray, " n"]  # from the first half; they set the threshold of similarity
    tests: list[Int[np.ndarray, " n"]]  # from the second half: each decile, weakest first, and then silent tokens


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
    trials = _make_trials(encoded, blocks, in_first, backgrounds, per_decile, seed)
    needed = [rows for trial in trials for rows in (trial.examples, *trial.tests)]
    vectors = _TokenVectors(encoded, embed, np.concatenate([*backgrounds, *needed]), centre_on=backgrounds[0])

    descriptions = [_describe(vectors[trial.examples], vectors[trial.silent_examples]) for trial in trials]
    rows = []
    for i, trial in enumerate(trials):
        counts = {"score": _count_right(trial, vectors, *descriptions[i])}
        if len(trials) > 1:  # the trials are in a random order, so the one before is a random other block
            counts["shuffled"] = _count_right(trial, vectors, *descriptions[i - 1])
        rows.append({"block": trial.block} | block_scores(counts))
    return pool_scores(rows, seed) | {"blocks": rows}


class _TokenVectors:
    """Embeds tokens. Half of a vector stands for the token alone, and half for the text that ends with it."""

    def __init__(
        self, encoded: EncodedCorpus, embed: Embed, rows: Int[np.ndarray, " n"], centre_on: Int[np.ndarray, " m"]
    ):
        self._rows = np.unique(rows)
        starts = self._rows + 1 - np.minimum(encoded.codes.positions[self._rows], _CONTEXT_TOKENS)
        words = [token.strip() for token in encoded.labels.at(self._rows)]
        contexts = ["".join(encoded.tokens(np.arange(a, b + 1))) for a, b in zip(starts, self._rows, strict=True)]
        self._vectors = np.hstack([embed_distinct(embed, words), embed_distinct(embed, contexts)])
        self._vectors -= self[centre_on].mean(0)  # what all tokens share says nothing about a block
        self._vectors = unit(self._vectors)

    def __getitem__(self, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n e"]:
        return self._vectors[np.searchsorted(self._rows, rows)]


def embed_distinct(embed: Embed, texts: Sequence[str]) -> Float[np.ndarray, "n e"]:
    """Returns a vector for each text. A text that is repeated is embedded once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    vectors = np.asarray(embed(list(places)))
    if vectors.ndim != 2 or len(vectors) != len(places):
        raise BsfError(f"`embed` must return a vector for each text. For {len(places)}, it gave shape {vectors.shape}.")
    return vectors[[places[text] for text in texts]]


def _make_trials(
    encoded: EncodedCorpus,
    blocks: int | Sequence[int],
    in_first: Bool[np.ndarray, " N"],
    backgrounds: Sequence[np.ndarray],
    per_decile: int,
    seed: int,
) -> list[_Trial]:
    def make_trial(block: int) -> _Trial | None:
        firing = encoded.firing(block)
        weakest_first = firing.rows[np.argsort(firing.norms, kind="stable")]
        shown = weakest_first[in_first[weakest_first]]
        tested = weakest_first[~in_first[weakest_first]]
        silent_shown, silent_tested = (np.setdiff1d(rows, firing.rows) for rows in backgrounds)
        if min(len(shown), len(tested), len(silent_shown), len(silent_tested)) < DECILES:
            return None
        ranks = np.unique(np.linspace(0, len(shown) - 1, _EXAMPLES).astype(int))
        rng = np.random.default_rng([seed, block])
        deciles = [rng.permutation(decile)[:per_decile] for decile in np.array_split(tested, DECILES)]
        return _Trial(block, shown[ranks], silent_shown, [*deciles, silent_tested])

    return draw_trials(make_trial, encoded.num_blocks, blocks, "tokens", seed)


def _describe(examples: Float[np.ndarray, "n e"], silent: Float[np.ndarray, "m e"]) -> tuple[np.ndarray, float]:
    """Returns the examples' mean direction, and the similarity to it that best parts them from the silent tokens."""
    description = unit(examples.sum(0))
    # Each example is compared with the mean of the others, since a held-out token will not be part of the mean.
    firing = np.einsum("ne,ne->n", examples, unit(examples.sum(0) - examples))
    others = silent @ description
    levels = np.unique(np.concatenate([firing, others]))
    thresholds = np.append((levels[:-1] + levels[1:]) / 2, levels[-1])
    accuracies = (firing > thresholds[:, None]).mean(1) + (others <= thresholds[:, None]).mean(1)
    return description, float(thresholds[accuracies.argmax()])


def _count_right(trial: _Trial, vectors: _TokenVectors, description: np.ndarray, threshold: float) -> dict[str, Any]:
    """Counts the right predictions in each decile, and among the silent tokens."""
    *deciles, silent = (vectors[rows] @ description > threshold for rows in trial.tests)
    usable = [len(rows) for rows in trial.tests]
    right = [int(says_it_fires.sum()) for says_it_fires in deciles] + [int((~silent).sum())]
    return {"asked": sum(usable), "right": right, "usable": usable}
