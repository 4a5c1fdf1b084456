"""Attributes a prediction to (token, block) pairs.

An activation is the mean, plus each active block's contribution, plus the reconstruction's error. The error is kept,
so the model runs on its true activations, and ablating a pair means subtracting that one contribution.

One gradient estimates the effect of every pair. A block is often a large part of its token's activation, so the
gradient finds the pairs that matter, but misjudges their size. The largest are therefore measured, by really ablating
them. That is exact, and costs less than one more gradient for each of them would.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import Reading, readings_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import TextTokens, with_opening

_MOST_ROWS = 8  # ablations in one pass of the model
_MOST_POSITIONS = 4096  # in one pass, unless the prompt alone is longer
_SHOWN_PAIRS = 12


class Pair(NamedTuple):
    """One block on one token, and its effect on the prediction."""

    position: int
    token: str
    block: int
    effect: float
    is_measured: bool  # false if the effect is the gradient's estimate


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """How much each active block, on each token of a prompt, adds to a prediction.

    The prediction's score is the target's log probability, less that of `versus` if there is one. An effect is
    how far the score would fall if that block were removed from that token. So a positive effect supports the target.

    Attributes:
        reading: The prompt, and its active blocks.
        target: The token that is predicted.
        versus: The token that it is compared with, or None.
        score: The score with nothing removed, in nats.
        effects: For each slot of `reading.blocks`, its effect. An empty slot has 0.
        is_measured: True where the effect is from a real ablation, and false where it is from `estimates`.
        estimates: Every effect as the gradient estimates it.
        error_effects: The gradient's estimate for each token's reconstruction error, which no block accounts for. A
            masked token has no blocks, so its whole effect is here.
    """

    reading: Reading
    target: str
    versus: str | None
    score: float
    effects: Float[np.ndarray, "T k"]
    is_measured: Bool[np.ndarray, "T k"]
    estimates: Float[np.ndarray, "T k"]
    error_effects: Float[np.ndarray, " T"]
    _resources: Resources

    def top(self, count: int = 20) -> list[Pair]:
        """Returns the pairs with the largest effects, whatever their sign, largest first."""
        pairs = []
        for place in _largest(self.reading, self.effects, checks.whole_number("count", count)):
            position, _ = place
            block = int(self.reading.blocks[place])
            token = self.reading.tokens[position]
            pairs.append(Pair(position, token, block, float(self.effects[place]), bool(self.is_measured[place])))
        return pairs

    def __repr__(self) -> str:
        lines = [f"Attribution of {self._question()}. The largest effects:"]
        for pair in self.top(_SHOWN_PAIRS):
            line = f"{pair.effect:+8.3f}  block {pair.block:<6} on token {pair.position} {pair.token!r}"
            lines.append(line if pair.is_measured else f"{line} (estimated)")
        lines.append(f"{self.error_effects.sum():+8.3f}  the reconstruction's error, on all tokens (estimated)")
        if masked := self._masked_tokens():
            lines.append(f"{self._masked_effect():+8.3f}  of that is on masked tokens: {display.quoted(masked)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        totals = self.effects.sum(1)
        strengths = np.abs(totals) / max(np.abs(totals).max(), 1e-30)
        notes = [
            f"blocks {total:+.3f}, error {error:+.3f}" for total, error in zip(totals, self.error_effects, strict=True)
        ]
        spans = display.spans(self.reading.tokens, strengths, np.where(totals > 0, display.BLUE, display.RED), notes)
        pairs = self.top(_SHOWN_PAIRS)
        labels = {pair.block: self._resources.label(pair.block, 5) for pair in pairs}
        largest = max(float(np.abs(self.effects).max()), 1e-30)
        values = {"question": self._question(), "spans": spans, "pairs": pairs, "labels": labels, "largest": largest}
        return display.html(
            "attribution",
            versus=self.versus,
            error=float(self.error_effects.sum()),
            masked=self._masked_tokens(),
            masked_effect=self._masked_effect(),
            **values,
        )

    def _masked_tokens(self) -> list[str]:
        """Returns the first few of the tokens that the mask leaves out."""
        return [self.reading.tokens[position] for position in np.flatnonzero(~self.reading.kept)[:_SHOWN_PAIRS]]

    def _masked_effect(self) -> float:
        return float(self.error_effects[~self.reading.kept].sum())

    def _question(self) -> str:
        if self.versus is None:
            return f"{self.target!r}, which has probability {np.exp(self.score):.1%}"
        return f"{self.target!r} against {self.versus!r}, whose logits differ by {self.score:+.2f}"


def attribute(resources: Resources, prompt: TextTokens, target_ids: list[int], measure: int) -> Attribution:
    """Attributes the log probability of one next token, or the difference between those of two."""
    site = resources.site
    token_ids = with_opening(resources, prompt.ids)[None]
    targets = np.array([target_ids])
    found = resources.model.gradient(token_ids, targets, site.layer, site=site.kind, weights=_weights(target_ids))
    score = float(found.log_probability[0])
    first = len(resources.delimiters.opening)
    (reading,) = readings_of(resources, [prompt], found.activations[0, first:])
    gradient = found.gradient[0, first:]
    estimates = _along_contributions(resources, reading, gradient)

    effects = estimates.copy()
    is_measured = np.zeros(effects.shape, bool)
    places = _largest(reading, estimates, measure)
    ablated_scores = _scores_without(resources, reading, found.activations, places, target_ids)
    for place, ablated_score in zip(places, ablated_scores, strict=True):
        effects[place] = score - ablated_score
        is_measured[place] = True

    names = [resources.vocabulary[token] for token in target_ids]
    return Attribution(
        reading=reading,
        target=names[0],
        versus=names[1] if len(names) > 1 else None,
        score=score,
        effects=effects,
        is_measured=is_measured,
        estimates=estimates,
        error_effects=np.einsum("td,td->t", gradient, reading.errors),
        _resources=resources,
    )


def _largest(reading: Reading, effects: Float[np.ndarray, "T k"], count: int) -> list[tuple[int, int]]:
    """Returns the position and the slot of the active blocks with the largest effects, largest first."""
    positions, slots = np.nonzero(reading.blocks >= 0)
    order = np.argsort(-np.abs(effects[positions, slots]), kind="stable")[:count]
    return list(zip(positions[order].tolist(), slots[order].tolist(), strict=True))


def _scores_without(
    resources: Resources,
    reading: Reading,
    clean: Float[np.ndarray, "1 longer d"],
    places: list[tuple[int, int]],
    target_ids: list[int],
) -> Iterator[float]:
    """Yields the prediction's score with each pair removed in turn. `clean` has the activations, with BOS."""
    site = resources.site
    first = len(resources.delimiters.opening)
    rows = min(_MOST_ROWS, max(1, _MOST_POSITIONS // clean.shape[1]))
    token_ids = np.tile(with_opening(resources, reading.token_ids), (rows, 1))
    for start in tqdm(range(0, len(places), rows), desc="Ablating", unit="pass", delay=5, leave=False):
        some = places[start : start + rows]
        ablated = clean.repeat(rows, axis=0)  # a last, smaller batch would be compiled anew
        for row, (position, slot) in enumerate(some):
            block = reading.blocks[position, slot]
            ablated[row, first + position] -= resources.contribution(block, reading.coordinates[position, slot])
        logits = resources.model.next_logits(token_ids, replace=(site.layer, ablated), site=site.kind)
        yield from scipy.special.log_softmax(logits[: len(some)], axis=1)[:, target_ids] @ _weights(target_ids)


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
