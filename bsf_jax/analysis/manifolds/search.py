"""Finds the block that holds a family of words, such as the months, in their natural order.

The *order* of a set of points is the correlation between their squared distances and those of an even ring or line.

The block is chosen on half of the documents, and scored on the other half. Many blocks hold a faint copy of a manifold
in good order, so the choice multiplies the order by how far the block spreads the members.

A word tends to lie at the same place in both halves, so a held-out score alone can mislead. The control therefore
repeats the whole search for many shuffled orders of the members.

Shapes: c candidate blocks, n occurrences of the family, m members, p orders (the true one first).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.blocks.axes import unit_length
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.manifolds.families import Family, Occurrences, Unmeasurable, firing_rates, split_family

LEVEL = 0.05  # a family counts as found if its p-value is below this
_LEAST_FIRING = 0.25  # a candidate fires on this share of the average member. A latent needs it on one member only.
_MOST_CANDIDATES = 512
_RUNNERS_UP = 3


@dataclasses.dataclass(frozen=True)
class RunnerUp:
    """A block that came close to being chosen. Its figures mean the same as those of `Manifold`."""

    block: int
    firing: float
    order: float
    plane_share: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Manifold:
    """A family, and the block that holds it best.

    Attributes:
        family: The family that was looked for.
        members: The places in the family of the members that were scored: those that occur in both halves.
        tokens: How often those members occur.
        blocks: The chosen block, or an SAE's best few latents.
        firing: The share of the held-out occurrences on which any of `blocks` is active.
        order: The order of `points`. An even ring or line has 1.
        chance_order: The mean order that the same search finds for shuffled members.
        p_value: The share of the searches that find as good an order.
        points: Each member's mean code direction, on the held-out half.
        basis: Orthonormal rows that span the block.
        means: Each member's mean raw activation, or None if raw activations are not available.
        runners_up: The next best blocks, best first. An SAE has none.
    """

    family: Family
    members: Int[np.ndarray, " m"]
    tokens: int
    blocks: list[int]
    firing: float
    order: float
    chance_order: float
    p_value: float
    points: Float[np.ndarray, "m b"]
    basis: Float[np.ndarray, "b d"]
    means: Float[np.ndarray, "m d"] | None
    runners_up: Sequence[RunnerUp] = ()

    @property
    def is_found(self) -> bool:
        """Whether the order passes the control: shuffled members rarely do as well."""
        return self.p_value < LEVEL

    @property
    def labels(self) -> list[str]:
        """The first spelling of each member that was scored."""
        return [self.family.labels[member] for member in self.members]

    @property
    def captions(self) -> list[str]:
        """What a figure calls each of those members."""
        captions = self.family.captions or self.family.labels
        return [captions[member] for member in self.members]

    @property
    def projected_means(self) -> Float[np.ndarray, "m b"] | None:
        """The members' mean activations, centred and projected onto the block."""
        return None if self.means is None else (self.means - self.means.mean(0)) @ self.basis.T

    @property
    def plane_share(self) -> float | None:
        """The share of the family's plane that lies in the block. That is the plane in which `means` spread most."""
        return _plane_share(self.means, self.basis)

    def summary(self) -> dict[str, object]:
        """Returns its figures as plain values, for JSON."""
        share = self.plane_share
        projected = self.projected_means
        size, width = self.basis.shape
        return {
            "family": self.family.name,
            "shape": "ring" if self.family.is_ring else "line",
            "labels": self.labels,
            "tokens": self.tokens,
            "blocks": self.blocks,
            "firing": self.firing,
            "order": self.order,
            "family_size": len(self.family.members),
            "runners_up": [vars(each) for each in self.runners_up],
            "chance_order": self.chance_order,
            "p_value": self.p_value,
            "is_found": self.is_found,
            "plane_share": share,
            "plane_ratio": None if share is None else share * width / size,
            "points": self.points.tolist(),
            "projected_means": None if projected is None else projected.tolist(),
        }


class _Half(NamedTuple):
    """The candidates' codes, at the family's occurrences in one half of the documents."""

    codes: Float[np.ndarray, "c n b"]  # zeros where a candidate is not active
    is_member: Bool[np.ndarray, "m n"]
    reads_latents: bool

    def points(self) -> Float[np.ndarray, "c m b"]:
        """Returns each member's mean code direction. A latent has no direction, so it gives its mean strength."""
        if self.reads_latents:
            weights = self.is_member.astype(np.float32)
            return weights @ self.codes / weights.sum(1)[:, None]
        return self._means_where_active(unit_length(self.codes))

    def variances(self) -> Float[np.ndarray, " c"]:
        """Returns how far each candidate spreads the members' mean codes.

        A block gets no credit for being silent on some members, and its spread is scaled by how often it fires.
        """
        if self.reads_latents:
            return self.points().var(1).sum(-1)
        rates = self.codes.any(-1).mean(1)
        return self._means_where_active(self.codes).var(1).sum(-1) * rates**2

    def _means_where_active(self, codes: Float[np.ndarray, "c n b"]) -> Float[np.ndarray, "c m b"]:
        """Averages each member's codes that are not zero. A member with none gets the mean of all members."""
        weights = self.is_member.astype(np.float32)
        sums = weights @ codes
        counts = weights @ codes.any(-1, keepdims=True)
        overall = sums.sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1)
        return np.where(counts > 0, sums / np.maximum(counts, 1), overall)


def find_manifold(
    encoded: EncodedCorpus,
    family: Family,
    latents: int = 4,
    block: int | None = None,
    permutations: int = 4999,
    seed: int = 0,
) -> Manifold:
    """Finds the block that best keeps a family's order.

    Args:
        encoded: Encoded text, from `load_codes`.
        family: One of `FAMILIES`, or a family from `load_family`.
        latents: For an SAE, how many latents to take together in the place of one block.
        block: Measures this block, and does not search.
        permutations: How many shuffled orders the control tries.
        seed: Splits the documents, and shuffles the orders.

    Raises:
        Unmeasurable: The family is too rare in the text, or no block fires on enough of it.

    >>> from bsf_jax.analysis import FAMILIES, toy_codes
    >>> months = find_manifold(toy_codes(), FAMILIES["months"])
    >>> months.blocks, round(months.order, 2)
    ([0], 1.0)
    """
    found, members, in_first = split_family(encoded, family, seed)
    rng = np.random.default_rng(seed)
    dictionary = encoded.dictionary
    reads_latents = dictionary.frames.shape[1] == 1  # an SAE, or blocks of one dimension: those have no direction
    candidates = _candidates(encoded, found.subset(in_first), reads_latents) if block is None else np.array([block])
    if not len(candidates):
        raise Unmeasurable(f"No block is active on {_LEAST_FIRING:.0%} of the {family.name}.")

    codes = np.stack([encoded.firing(each).at(found.rows) for each in candidates])
    is_member = members[:, None] == found.members
    choosing = _Half(codes[:, in_first], is_member[:, in_first], reads_latents)
    held_out = _Half(codes[:, ~in_first], is_member[:, ~in_first], reads_latents)

    shuffled = rng.permuted(np.tile(members, (permutations, 1)), axis=1)
    ideal_gaps = unit_length(_centred(family.squared_gaps(np.vstack([members, shuffled]))))
    gaps = _squared_gaps(choosing.points())
    variances = choosing.variances()
    count = min(latents, len(candidates)) if reads_latents else 1
    chosen_by_order = _choose(gaps, ideal_gaps, variances, count)
    chosen = chosen_by_order[0]

    points = held_out.points()
    held_out_gaps = _squared_gaps(points)
    orders = np.einsum("pq,pq->p", unit_length(held_out_gaps[chosen_by_order].sum(1)), ideal_gaps)
    is_active = np.count_nonzero(held_out.codes, axis=-1) > 0
    means = _mean_activations(encoded, found, members, rng)

    def runner_up(place: int) -> RunnerUp:
        order = unit_length(held_out_gaps[place]) @ ideal_gaps[0]
        share = _plane_share(means, dictionary.subspaces[candidates[place]])
        return RunnerUp(int(candidates[place]), float(is_active[place].mean()), float(order), share)

    ranking = np.argsort(-(unit_length(gaps) @ ideal_gaps[0]) * np.sqrt(variances), kind="stable")
    others = [] if reads_latents else ranking[ranking != chosen[0]][:_RUNNERS_UP].tolist()
    rows = np.concatenate(dictionary.subspaces[candidates[chosen]])
    return Manifold(
        family,
        members,
        tokens=len(found.rows),
        blocks=candidates[chosen].tolist(),
        firing=float(is_active[chosen].any(0).mean()),
        order=float(orders[0]),
        chance_order=float(orders[1:].mean()),
        p_value=float((orders >= orders[0] - 1e-9).mean()),
        points=np.concatenate(points[chosen], axis=1),
        basis=scipy.linalg.orth(rows.T).T if reads_latents else rows[rows.any(1)],
        means=means,
        runners_up=[runner_up(place) for place in others],
    )


def find_manifolds(
    texts: Callable[[Family], EncodedCorpus], families: Sequence[Family], latents: int = 4
) -> tuple[list[Manifold], list[str]]:
    """Looks for each family in `texts(family)`. Returns the manifolds, and a reason for each family that has none."""
    found = []
    reasons = []
    for family in families:
        try:
            found.append(find_manifold(texts(family), family, latents))
        except Unmeasurable as reason:
            reasons.append(str(reason))
    return found, reasons


def principal_axes(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "axes d"]:
    """Returns the directions in which the points spread, widest first."""
    return np.linalg.svd(points - points.mean(0), full_matrices=False).Vh


def _plane_share(means: Float[np.ndarray, "m d"] | None, basis: Float[np.ndarray, "b d"]) -> float | None:
    if means is None:
        return None
    plane = principal_axes(means)[:2]
    return float(((plane @ basis.T) ** 2).sum() / 2)


def _candidates(encoded: EncodedCorpus, found: Occurrences, reads_latents: bool) -> Int[np.ndarray, " c"]:
    """Returns the blocks that fire on enough of the family, the most frequent first."""
    rates_by_member = firing_rates(encoded, found)
    rates = rates_by_member.max(0) if reads_latents else rates_by_member.mean(0)
    best = np.argsort(-rates, kind="stable")[:_MOST_CANDIDATES]
    return best[rates[best] >= _LEAST_FIRING]


def _squared_gaps(points: Float[np.ndarray, "c m b"]) -> Float[np.ndarray, "c pairs"]:
    """Returns the squared distance between each pair of members, centred so that a dot product is a covariance."""
    return _centred(np.stack([scipy.spatial.distance.pdist(each, "sqeuclidean") for each in points]))


def _choose(
    gaps: Float[np.ndarray, "c pairs"],
    ideal_gaps: Float[np.ndarray, "p pairs"],
    variances: Float[np.ndarray, " c"],
    count: int,
) -> Int[np.ndarray, "p count"]:
    """Chooses `count` candidates greedily for each order, by their joint order times their joint spread.

    The squared distances of a set are the sum of its members', so every set is scored from dot products alone.
    """
    with_ideal = ideal_gaps @ gaps.T
    gram = gaps @ gaps.T
    chosen = np.empty((len(ideal_gaps), 0), int)
    for _ in range(count):
        with_chosen = gram[chosen].sum(1)
        chosen_squares = np.take_along_axis(with_chosen, chosen, 1).sum(1, keepdims=True)
        chosen_with_ideal = np.take_along_axis(with_ideal, chosen, 1).sum(1, keepdims=True)
        lengths = np.sqrt(np.maximum(chosen_squares + 2 * with_chosen + gram.diagonal(), 1e-30))
        spreads = np.sqrt(variances[chosen].sum(1, keepdims=True) + variances)
        scores = spreads * (chosen_with_ideal + with_ideal) / lengths
        np.put_along_axis(scores, chosen, -np.inf, 1)
        chosen = np.column_stack([chosen, scores.argmax(1)])
    return chosen


def _mean_activations(
    encoded: EncodedCorpus, found: Occurrences, members: Int[np.ndarray, " m"], rng: np.random.Generator
) -> Float[np.ndarray, "m d"] | None:
    """Returns each member's mean raw activation, from a sample of its occurrences."""
    if encoded.residuals is None:
        return None
    sample = found.sample(encoded.samples, rng)
    x = encoded.residuals(sample.rows)
    return np.stack([x[sample.members == member].mean(0, dtype=np.float64) for member in members])


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)
