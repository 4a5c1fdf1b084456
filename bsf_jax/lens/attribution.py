"""Attributes a prediction to (token, block) pairs, by gradients.

An activation is the mean, plus each active block's contribution, plus the reconstruction's error. The error is kept,
so the model runs on its true activations, and ablating a pair means subtracting that one contribution.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.lens import checks, display
from bsf_jax.lens.corpus import label_of
from bsf_jax.lens.reading import Reading, readings_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import Tokens, with_bos

_ABLATIONS_AT_ONCE = 4
_SHOWN_PAIRS = 12


class Pair(NamedTuple):
    """One block on one token, and its effect on the prediction."""

    position: int
    token: str
    block: int
    effect: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """How much each active block, on each token of a prompt, adds to a prediction.

    The prediction's score is the target's log probability, less that of `versus` if there is one. An effect estimates
    how far the score would fall if that block were removed from that token. So a positive effect supports the target.

    Attributes:
        reading: The prompt, and its active blocks.
        target: The token that is predicted.
        versus: The token that it is compared with, or None.
        score: The score with nothing removed, in nats.
        effects: For each slot of `reading.blocks`, its effect. An empty slot has 0.
        error_effects: The effect of each token's reconstruction error, which is what no block accounts for.
    """

    reading: Reading
    target: str
    versus: str | None
    score: float
    effects: Float[np.ndarray, "T k"]
    error_effects: Float[np.ndarray, " T"]
    _target_ids: list[int]
    _resources: Resources

    def top(self, count: int = 20) -> list[Pair]:
        """Returns the pairs with the largest effects, whatever their sign, largest first."""
        pairs = []
        for position, slot in self._largest(count):
            block = int(self.reading.blocks[position, slot])
            pairs.append(Pair(position, self.reading.tokens[position], block, float(self.effects[position, slot])))
        return pairs

    def ablations(self, count: int = 20) -> Float[np.ndarray, " count"]:
        """Returns the true effects of `top(count)`, by running the model with each of those pairs removed in turn."""
        model = self._resources.model
        site = self._resources.site
        token_ids = np.tile(with_bos(self._resources, self.reading.token_ids), (_ABLATIONS_AT_ONCE, 1))
        clean = np.asarray(model.activations(token_ids[:1], site.layer, site=site.kind))
        pairs = self._largest(count)
        scores: list[float] = []
        for start in tqdm(range(0, len(pairs), _ABLATIONS_AT_ONCE), desc="Ablating", delay=5, leave=False):
            ablated = clean.repeat(_ABLATIONS_AT_ONCE, axis=0)
            for row, (position, slot) in enumerate(pairs[start : start + _ABLATIONS_AT_ONCE]):
                block = self.reading.blocks[position, slot]
                contribution = self._resources.contribution(block, self.reading.coordinates[position, slot])
                ablated[row, 1 + position] -= contribution
            logits = model.next_logits(token_ids, replace=(site.layer, ablated), site=site.kind)
            log_probabilities = scipy.special.log_softmax(logits, axis=1)[:, self._target_ids]
            scores.extend(log_probabilities @ _weights(self._target_ids))
        return self.score - np.array(scores[: len(pairs)], np.float32)

    def __repr__(self) -> str:
        lines = [f"Attribution of {self._question()}. The largest effects:"]
        for pair in self.top(_SHOWN_PAIRS):
            lines.append(f"{pair.effect:+8.3f}  block {pair.block:<6} on token {pair.position} {pair.token!r}")
        lines.append(f"{self.error_effects.sum():+8.3f}  the reconstruction's error, on all tokens")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        totals = self.effects.sum(1)
        strengths = np.abs(totals) / max(np.abs(totals).max(), 1e-30)
        notes = [
            f"blocks {total:+.3f}, error {error:+.3f}" for total, error in zip(totals, self.error_effects, strict=True)
        ]
        spans = display.spans(self.reading.tokens, strengths, np.where(totals > 0, display.BLUE, display.RED), notes)
        pairs = self.top(_SHOWN_PAIRS)
        labels = {pair.block: label_of(self._resources, pair.block, 5) for pair in pairs}
        largest = max(float(np.abs(self.effects).max()), 1e-30)
        values = {"question": self._question(), "spans": spans, "pairs": pairs, "labels": labels, "largest": largest}
        return display.html("attribution", error=float(self.error_effects.sum()), **values)

    def _question(self) -> str:
        if self.versus is None:
            return f"{self.target!r}, which has probability {np.exp(self.score):.1%}"
        return f"{self.target!r} against {self.versus!r}, whose logits differ by {self.score:+.2f}"

    def _largest(self, count: int) -> list[tuple[int, int]]:
        """Returns the position and the slot of the largest effects."""
        count = checks.whole_number("count", count, 1, 10**6)
        positions, slots = np.nonzero(self.reading.blocks >= 0)
        order = np.argsort(-np.abs(self.effects[positions, slots]), kind="stable")[:count]
        return list(zip(positions[order].tolist(), slots[order].tolist(), strict=True))


def attribute(resources: Resources, prompt: Tokens, target_ids: list[int]) -> Attribution:
    """Attributes the log probability of one next token, or the difference between those of two."""
    site = resources.site
    token_ids = with_bos(resources, prompt.ids)[None]
    targets = np.array([target_ids])
    found = resources.model.gradient(token_ids, targets, site.layer, site=site.kind, weights=_weights(target_ids))
    (reading,) = readings_of(resources, [prompt], found.activations[0, 1:])
    gradient = found.gradient[0, 1:]
    effects = _along_contributions(resources, reading, gradient)
    error_effects = np.einsum("td,td->t", gradient, reading.errors)
    names = [resources.vocabulary[token] for token in target_ids]
    versus = names[1] if len(names) > 1 else None
    score = float(found.log_probability[0])
    return Attribution(reading, names[0], versus, score, effects, error_effects, target_ids, resources)


def _along_contributions(
    resources: Resources, reading: Reading, gradient: Float[np.ndarray, "T d"]
) -> Float[np.ndarray, "T k"]:
    """Returns the dot product of each pair's contribution with its token's gradient."""
    dictionary = resources.dictionary
    effects = np.empty(reading.blocks.shape, np.float32)
    for position, blocks in enumerate(reading.blocks):  # one at a time, since all their frames could take gigabytes
        by_coordinate = dictionary.frames[blocks] @ gradient[position] / dictionary.normalization.scale
        effects[position] = (by_coordinate * reading.coordinates[position]).sum(1)
    return effects


def _weights(target_ids: list[int]) -> Int[np.ndarray, " targets"]:
    """The score adds the first token's log probability, and subtracts the second's."""
    return np.array([1, -1][: len(target_ids)])
