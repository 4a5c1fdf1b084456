"""Attributes a prediction to (token, block) pairs.

An activation is the mean, plus each active block's contribution, plus the reconstruction's error. The error is kept,
so the model runs on its true activations, and ablating a pair means subtracting that one contribution.

One gradient estimates the effect of every pair. A block is often a large part of its token's activation, so the
gradient finds the pairs that matter, but misjudges their size. The largest are therefore measured, by really ablating
them. That is exact, and costs less than one more gradient for each of them would.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import Reading, readings_of
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import TextTokens, as_batch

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
        for position, slot in _largest(self.reading, self.effects, checks.whole_number("count", count)).tolist():
            block = int(self.reading.blocks[position, slot])
            effect = float(self.effects[position, slot])
            is_measured = bool(self.is_measured[position, slot])
            pairs.append(Pair(position, self.reading.tokens[position], block, effect, is_measured))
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
        return display.html("attribution", attribution=self, spans=spans, pairs=pairs, labels=labels)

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
    weights = np.array([1, -1][: len(target_ids)])
    token_ids = as_batch(resources, [prompt.ids]).ids
    found = resources.model.gradient(token_ids, np.array([target_ids]), site.layer, site=site.kind, weights=weights)
    score = float(found.log_probability[0])
    first = len(resources.delimiters.opening)
    (reading,) = readings_of(resources, [prompt], found.activations[0, first:])
    gradient = found.gradient[0, first:]
    estimates = np.empty(reading.blocks.shape, np.float32)
    for position, blocks in enumerate(reading.blocks):  # one at a time, since all their frames could take gigabytes
        contributions = resources.contribution(blocks, reading.coordinates[position, :, None])[:, 0]
        estimates[position] = contributions @ gradient[position]

    effects = estimates.copy()
    is_measured = np.zeros(effects.shape, bool)
    pairs = _largest(reading, estimates, measure)
    rows = min(_MOST_ROWS, max(1, _MOST_POSITIONS // token_ids.size))
    copies = as_batch(resources, [prompt.ids] * rows)  # a last, smaller batch would be compiled anew
    for start in tqdm(range(0, len(pairs), rows), desc="Ablating", unit="pass", delay=5, leave=False):
        positions, slots = pairs[start : start + rows].T
        removed = resources.contribution(reading.blocks[positions, slots], reading.coordinates[positions, slots, None])
        ablated = found.activations.repeat(rows, axis=0)
        ablated[np.arange(len(positions)), first + positions] -= removed[:, 0]
        effects[positions, slots] = score - resources.predict(copies, ablated)[: len(positions), target_ids] @ weights
        is_measured[positions, slots] = True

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


def _largest(reading: Reading, effects: Float[np.ndarray, "T k"], count: int) -> Int[np.ndarray, "count 2"]:
    """Returns the position and the slot of the active blocks with the largest effects, largest first."""
    is_active = reading.blocks >= 0
    return np.argwhere(is_active)[np.argsort(-np.abs(effects[is_active]), kind="stable")[:count]]
