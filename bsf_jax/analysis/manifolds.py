"""Known manifolds: the block that keeps a family's natural order.

A set of points keeps the order as far as its squared distances correlate with those of an even ring or line. The block
is chosen on half of the documents, by its order times how far it spreads the members: many blocks hold a faint copy of
a manifold, in as good an order. It is scored on the other half. A word tends to lie at the same place in both halves,
so the null makes the same search, for each of many shuffled orders.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.families import FEWEST_MEMBERS, Family, Occurrences, find_family
from bsf_jax.errors import BsfError
from bsf_jax.formats.windows import ranges

_LEAST_FIRING = 0.25  # of a member's tokens: on average for a block, and at best for an SAE's latent
_MOST_CANDIDATES = 512
_RUNNERS_UP = 3


class Unmeasurable(BsfError):
    """The text or the dictionary has too little of a family."""


@dataclasses.dataclass(frozen=True)
class RunnerUp:
    """A block that came close to being chosen. Its figures are measured as the chosen block's are."""

    block: int
    firing: float
    order: float
    plane_share: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Manifold:
    family: Family
    members: Int[np.ndarray, " m"]  # those that occur in both halves
    tokens: int
    blocks: list[int]  # one, or an SAE's best few latents
    firing: float  # the share of the family's tokens, in the second half, on which any of them is active
    order: float
    chance_order: float  # the null's mean
    p_value: float
    points: Float[np.ndarray, "m b"]  # each member's mean code direction, in the second half
    basis: Float[np.ndarray, "b d"]  # orthonormal
    means: Float[np.ndarray, "m d"] | None  # each member's mean raw activation, if those are at hand
    runners_up: Sequence[RunnerUp] = ()  # best first; an SAE has none

    @property
    def labels(self) -> list[str]:
        return [self.family.labels[member] for member in self.members]

    @property
    def projected_means(self) -> Float[np.ndarray, "m b"] | None:
        return None if self.means is None else (self.means - self.means.mean(0)) @ self.basis.T

    @property
    def plane_share(self) -> float | None:
        """How much of the two directions that best spread the members' means lies in the block."""
        return _plane_share(self.means, self.basis)

    def summary(self) -> dict[str, object]:
        """Returns its figures as plain values, for JSON."""
        share = self.plane_share
        projected = self.projected_means
        plain = {name: getattr(self, name) for name in ("labels", "tokens", "blocks", "firing", "order")}
        return {"family": self.family.name, "shape": "ring" if self.family.is_ring else "line", **plain} | {
            "family_size": len(self.family.members),
            "runners_up": [vars(each) for each in self.runners_up],
            "chance_order": self.chance_order,
            "p_value": self.p_value,
            "plane_share": share,
            "plane_ratio": share and share * self.basis.shape[1] / len(self.basis),
            "points": self.points.tolist(),
            "projected_means": None if projected is None else projected.tolist(),
        }


def find_manifold(
    encoded: EncodedCorpus,
    family: Family,
    latents: int = 4,
    block: int | None = None,
    permutations: int = 4999,
    seed: int = 0,
) -> Manifold:
    """Finds the block that holds the family, or measures `block`. For an SAE, it takes `latents` together."""
    rng = np.random.default_rng(seed)
    found, members, in_first = _usable(encoded, family, seed)
    is_sae = encoded.dictionary.frames.shape[1] == 1
    candidates = _candidates(encoded, found, in_first, is_sae) if block is None else np.array([block])
    if not len(candidates):
        raise Unmeasurable(f"No block is active on {_LEAST_FIRING:.0%} of the {family.name}.")
    codes = np.stack([encoded.firing(each).at(found.rows) for each in candidates])
    is_active = np.count_nonzero(codes, axis=-1) > 0
    choosing, scoring = (
        _member_points(codes[:, side], found.members[side], members, is_sae) for side in (in_first, ~in_first)
    )
    orders = np.concatenate([members[None], rng.permuted(np.tile(members, (permutations, 1)), axis=1)])
    ideals = _unit(_centred(family.squared_gaps(orders)))
    variances = _member_variances(codes[:, in_first], found.members[in_first], members, is_sae)
    gaps = _gaps(choosing)
    chosen = _choose(gaps, ideals, variances, min(latents, len(candidates)) if is_sae else 1)
    held_out_gaps = _gaps(scoring)
    scores = np.einsum("pq,pq->p", _unit(held_out_gaps[chosen].sum(1)), ideals)
    rows = encoded.dictionary.subspaces[candidates[chosen[0]]].reshape(-1, encoded.dictionary.frames.shape[2])
    means = _mean_residuals(encoded, found, members, rng)
    ranking = np.argsort(-(_unit(gaps) @ ideals[0]) * np.sqrt(variances), kind="stable")
    runners_up = [
        RunnerUp(
            int(candidates[place]),
            float(is_active[place, ~in_first].mean()),
            float(_unit(held_out_gaps[place]) @ ideals[0]),
            _plane_share(means, encoded.dictionary.subspaces[candidates[place]]),
        )
        for place in ranking[ranking != chosen[0, 0]][: 0 if is_sae else _RUNNERS_UP]
    ]
    return Manifold(
        family,
        members,
        tokens=len(found.rows),
        blocks=candidates[chosen[0]].tolist(),
        firing=float(is_active[chosen[0]][:, ~in_first].any(0).mean()),
        order=float(scores[0]),
        chance_order=float(scores[1:].mean()),
        p_value=float((scores >= scores[0] - 1e-9).mean()),
        points=np.concatenate(scoring[chosen[0]], axis=1),
        basis=scipy.linalg.orth(rows.T).T if is_sae else rows[rows.any(1)],
        means=means,
        runners_up=runners_up,
    )


def find_manifolds(
    texts: Callable[[Family], EncodedCorpus], families: Sequence[Family], latents: int = 4
) -> tuple[list[Manifold], list[str]]:
    """Those that can be measured, and the reason for each family that cannot."""
    found, reasons = [], []
    for family in families:
        try:
            found.append(find_manifold(texts(family), family, latents))
        except Unmeasurable as reason:
            reasons.append(str(reason))
    return found, reasons


def principal_axes(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "axes d"]:
    """Returns the directions in which the points spread, widest first."""
    return np.linalg.svd(points - points.mean(0), full_matrices=False)[2]


def _plane_share(means: Float[np.ndarray, "m d"] | None, basis: Float[np.ndarray, "b d"]) -> float | None:
    return None if means is None else float(((principal_axes(means)[:2] @ basis.T) ** 2).sum() / 2)


def _usable(
    encoded: EncodedCorpus, family: Family, seed: int
) -> tuple[Occurrences, np.ndarray, Bool[np.ndarray, " n"]]:
    found = find_family(encoded, family)
    in_first = encoded.in_first_half(seed)[found.rows]
    counts = [np.bincount(found.members[side], minlength=len(family.members)) for side in (in_first, ~in_first)]
    members = np.flatnonzero(np.minimum(*counts) >= 2)
    if len(members) < FEWEST_MEMBERS:
        raise Unmeasurable(
            f"Only {len(members)} of the {family.name} occur twice in each half of the documents, "
            f"and {FEWEST_MEMBERS} must. Encode more text, or use --templates."
        )
    if rare := [label for member, label in enumerate(family.labels) if member not in members]:
        cause = f"too rare among the {family.name} to occur twice in each half of the documents"
        left_out.report(len(rare), "member", cause, repr(rare[0]))
    is_used = np.isin(found.members, members)
    return Occurrences(found.rows[is_used], found.members[is_used]), members, in_first[is_used]


def _candidates(
    encoded: EncodedCorpus, found: Occurrences, in_first: np.ndarray, is_sae: bool
) -> Int[np.ndarray, " c"]:
    rows, codes = found.rows[in_first], encoded.codes
    groups = np.unique(found.members[in_first], return_inverse=True)[1]
    hits = np.zeros((groups.max() + 1, encoded.num_blocks))
    np.add.at(
        hits, (groups.repeat(codes.counts[rows]), codes.blocks[ranges(codes.edges[rows], codes.edges[rows + 1])]), 1
    )
    by_member = hits / np.bincount(groups)[:, None]
    rates = by_member.max(0) if is_sae else by_member.mean(0)
    best = np.argsort(-rates, kind="stable")[:_MOST_CANDIDATES]
    return best[rates[best] >= _LEAST_FIRING]


def _member_points(
    codes: Float[np.ndarray, "c n b"], of: Int[np.ndarray, " n"], members: Int[np.ndarray, " m"], is_sae: bool
) -> Float[np.ndarray, "c m b"]:
    """A block's mean direction where it is active. A latent has no direction, so it gives its mean strength."""
    if not is_sae:
        return _means_where_active(_unit(codes), of, members)
    is_member = (members[:, None] == of).astype(np.float32)
    return is_member @ codes / is_member.sum(1)[:, None]


def _member_variances(
    codes: Float[np.ndarray, "c n b"], of: Int[np.ndarray, " n"], members: Int[np.ndarray, " m"], is_sae: bool
) -> Float[np.ndarray, " c"]:
    """Returns how far each candidate spreads the members' mean codes, as a variance.

    A block gets no credit for being silent on some members, and its spread is scaled by how often it fires.
    """
    if is_sae:
        return _member_points(codes, of, members, is_sae).var(1).sum(-1)
    return _means_where_active(codes, of, members).var(1).sum(-1) * codes.any(-1).mean(1) ** 2


def _means_where_active(
    codes: Float[np.ndarray, "c n b"], of: Int[np.ndarray, " n"], members: Int[np.ndarray, " m"]
) -> Float[np.ndarray, "c m b"]:
    """A member on which a block never fires gets the mean of all."""
    is_member = (members[:, None] == of).astype(np.float32)
    sums = is_member @ codes
    counts = is_member @ codes.any(-1, keepdims=True)
    overall = sums.sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1)
    return np.where(counts > 0, sums / np.maximum(counts, 1), overall)


def _gaps(points: Float[np.ndarray, "c m b"]) -> Float[np.ndarray, "c pairs"]:
    return _centred(np.stack([scipy.spatial.distance.pdist(each, "sqeuclidean") for each in points]))


def _choose(
    gaps: Float[np.ndarray, "c pairs"],
    ideals: Float[np.ndarray, "p pairs"],
    variances: Float[np.ndarray, " c"],
    count: int,
) -> Int[np.ndarray, "p count"]:
    """For each order, adds the candidate that helps most. Squared distances add, so no set is measured anew."""
    along, gram, chosen = ideals @ gaps.T, gaps @ gaps.T, np.empty((len(ideals), 0), int)
    for _ in range(count):
        cross = gram[chosen].sum(1)
        own, so_far = (np.take_along_axis(a, chosen, 1).sum(1, keepdims=True) for a in (cross, along))
        spreads = np.sqrt(variances[chosen].sum(1, keepdims=True) + variances)
        scores = spreads * (so_far + along) / np.sqrt(np.maximum(own + 2 * cross + gram.diagonal(), 1e-30))
        np.put_along_axis(scores, chosen, -np.inf, 1)
        chosen = np.concatenate([chosen, scores.argmax(1)[:, None]], axis=1)
    return chosen


def _mean_residuals(
    encoded: EncodedCorpus, found: Occurrences, members: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "m d"] | None:
    if encoded.residuals is None:
        return None
    rows = [rng.permutation(found.rows[found.members == member])[: encoded.samples] for member in members]
    x = np.split(encoded.residuals(np.concatenate(rows)), np.cumsum(list(map(len, rows)))[:-1])
    return np.stack([each.mean(0, dtype=np.float64) for each in x])


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30)
