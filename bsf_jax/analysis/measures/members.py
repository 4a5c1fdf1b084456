"""Measures how well a few units tell apart the members of a word family: March from April, or red from blue.

A *unit* is a block, or an SAE's latent. Units are added one at a time, on half of the documents, each time the one
that most helps a logistic regression to name the member. Accuracy is measured on the other half. Every unit that fires
on the family may be chosen, even a latent that fires on one member only.

Shapes: c candidate units, n occurrences of the family, m members.
"""

import dataclasses
import warnings
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.manifolds.families import (
    Family,
    Occurrences,
    Unmeasurable,
    firing_counts,
    firing_rates,
    split_family,
)
from bsf_jax.errors import BsfError

_MOST_EXAMPLES = 100  # of each member, in each half of the documents
_MOST_CANDIDATES = 1024
_FIRST_SHORTLIST = 24  # the i-th unit is the best of 24 / i, as ranked by least squares
_SHORTEST_SHORTLIST = 3
_INVERSE_PENALTY = 10.0  # a light one, on whitened codes
_CONTROL_UNITS = 4


@dataclasses.dataclass(frozen=True)
class MemberScores:
    """How well the best 1, 2, 3... units name a family's members.

    Attributes:
        family: The family's name.
        members: How many members were scored. Guessing has an accuracy of one over this.
        tokens: How many held-out occurrences were scored.
        units: The units, in the order in which they were chosen.
        dimensions: The total dimensions of the first 1, 2, 3... of them.
        accuracies: Their held-out accuracy. Every member counts equally, however often it occurs.
        shuffled: The control: the accuracy of the same search, for up to four units, when the members are shuffled.
    """

    family: str
    members: int
    tokens: int
    units: list[int]
    dimensions: list[int]
    accuracies: list[float]
    shuffled: float

    def with_units(self, count: int) -> float:
        """Returns the accuracy of the first `count` units, or of all of them if fewer fire on the family."""
        return self.accuracies[:count][-1]

    def with_dimensions(self, count: int) -> float:
        """Returns the accuracy of as many of the first units as fit in `count` dimensions."""
        fitting = sum(dimensions <= count for dimensions in self.dimensions)
        return self.with_units(fitting) if fitting else 1 / self.members


def measure_members(encoded: EncodedCorpus, family: Family, units: int = 4, seed: int = 0) -> MemberScores:
    """Measures how well a few blocks, or latents, tell a family's members apart on held-out documents.

    Args:
        encoded: Encoded text, from `load_codes`.
        family: One of `FAMILIES`, or a family from `load_family`.
        units: The most units to choose. To compare at equal dimensions, give an SAE b times as many.
        seed: Splits the documents, and samples the occurrences.

    Raises:
        Unmeasurable: The family is too rare in the text.

    >>> from bsf_jax.analysis import FAMILIES, toy_codes
    >>> scores = measure_members(toy_codes(), FAMILIES["months"], units=1)
    >>> scores.units, round(scores.with_units(1), 1), round(scores.shuffled, 1)
    ([0], 1.0, 0.1)
    """
    if not isinstance(units, int) or units < 1:
        raise BsfError(f"`units` must be a whole number from 1, and it is {units!r}.")
    rng = np.random.default_rng(seed)
    found, members, in_first = split_family(encoded, family, seed)
    training = found.subset(in_first).sample(_MOST_EXAMPLES, rng)
    test = found.subset(~in_first).sample(_MOST_EXAMPLES, rng)
    candidates = _candidates(encoded, training)
    if not len(candidates):
        raise Unmeasurable(f"No block fires twice on the {family.name}.")
    training_codes, test_codes = _whitened_codes(encoded, candidates, training.rows, test.rows)

    chosen, accuracies = _search(training_codes, training.members, test_codes, test.members, units)
    shuffled_training = rng.permutation(training.members)
    shuffled_test = rng.permutation(test.members)
    _, shuffled = _search(training_codes, shuffled_training, test_codes, shuffled_test, min(units, _CONTROL_UNITS))
    return MemberScores(
        family=family.name,
        members=len(members),
        tokens=len(test.rows),
        units=candidates[chosen].tolist(),
        dimensions=encoded.dictionary.sizes[candidates[chosen]].cumsum().tolist(),
        accuracies=accuracies,
        shuffled=shuffled[-1],
    )


def _candidates(encoded: EncodedCorpus, found: Occurrences) -> Int[np.ndarray, " c"]:
    """Returns the units that fire at least twice on the family. Those that cover most of any one member come first."""
    best = np.argsort(-firing_rates(encoded, found).max(0), kind="stable")
    return best[firing_counts(encoded, found.rows)[best] >= 2][:_MOST_CANDIDATES]


def _whitened_codes(
    encoded: EncodedCorpus, units: Int[np.ndarray, " c"], training_rows: np.ndarray, test_rows: np.ndarray
) -> tuple[Float[np.ndarray, "c n b"], Float[np.ndarray, "c n2 b"]]:
    """Returns the units' codes on both halves, centred and whitened as on the first, so that all axes weigh alike."""
    firings = [encoded.firing(unit) for unit in units]
    training = np.stack([firing.at(training_rows) for firing in firings]).astype(np.float64)
    test = np.stack([firing.at(test_rows) for firing in firings])
    mean = training.mean(1, keepdims=True)
    centred = training - mean
    variances, axes = np.linalg.eigh(centred.mT @ centred / len(training_rows))
    varies = variances > 1e-8 * (training**2).sum(2).mean(1, keepdims=True)
    whitening = axes * (varies / np.sqrt(np.where(varies, variances, 1)))[:, None]
    return centred @ whitening, (test - mean) @ whitening


def _search(
    training: Float[np.ndarray, "c n b"],
    training_members: Int[np.ndarray, " n"],
    test: Float[np.ndarray, "c n2 b"],
    test_members: Int[np.ndarray, " n2"],
    count: int,
) -> tuple[list[int], list[float]]:
    """Chooses units greedily. Returns their places among the candidates, and the test accuracy after each."""
    is_member = training_members[:, None] == np.unique(training_members)
    weights = is_member @ (1 / is_member.mean(0)) / is_member.shape[1]  # every member weighs the same
    chosen: list[int] = []
    accuracies = []
    for step in range(1, min(count, len(training)) + 1):
        gains = _least_squares_gains(training, chosen, is_member)
        ranking = [place for place in np.argsort(-gains, kind="stable").tolist() if place not in chosen]
        shortlist = ranking[: max(_FIRST_SHORTLIST // step, _SHORTEST_SHORTLIST)]
        fits = {
            place: _fit(np.hstack(list(training[[*chosen, place]])), training_members, weights) for place in shortlist
        }
        best = min(shortlist, key=lambda place: fits[place][0])
        chosen.append(best)
        is_right = fits[best][1].predict(np.hstack(list(test[chosen]))) == test_members
        accuracies.append(float(np.mean([is_right[test_members == each].mean() for each in np.unique(test_members)])))
    return chosen, accuracies


def _least_squares_gains(
    codes: Float[np.ndarray, "c n b"], chosen: list[int], is_member: Bool[np.ndarray, "n m"]
) -> Float[np.ndarray, " c"]:
    """Returns how much more of the members' indicators each unit would explain, beside those chosen."""
    targets = (is_member - is_member.mean(0)) / np.sqrt(is_member.sum(0))
    grams = codes.mT @ codes
    with_targets = codes.mT @ targets
    if chosen:  # take out what the chosen units already span
        basis = scipy.linalg.orth(np.hstack(list(codes[chosen])))
        with_basis = codes.mT @ basis
        grams -= with_basis @ with_basis.mT
        with_targets -= with_basis @ (basis.T @ targets)
    ridge = 1e-3 * len(targets) * np.eye(codes.shape[2])
    return (with_targets * np.linalg.solve(grams + ridge, with_targets)).sum((1, 2))


def _fit(
    x: Float[np.ndarray, "n columns"], members: Int[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
) -> tuple[float, Any]:
    """Fits a multinomial logistic regression. Returns its training loss, and the model."""
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore"):  # that it stops before converging, as when the members separate
        model = LogisticRegression(C=_INVERSE_PENALTY, tol=1e-3).fit(x, members, weights)
    chances = model.predict_proba(x)[np.arange(len(x)), np.searchsorted(model.classes_, members)]
    return float(-weights @ np.log(chances + 1e-12)), model
