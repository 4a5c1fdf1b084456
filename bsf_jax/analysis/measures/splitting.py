"""Measures how many units share one word family, and how often its main unit is silent.

A *unit* is a block, or an SAE's latent. The *main* unit is the one whose firing best marks the family's tokens, by F1
score. Others join it for as long as each raises the F1 of the group. An SAE tends to *split* a family among latents,
and a latent for one member may *absorb* that member, so that the main latent is silent on it.

Units are chosen on half of the documents, and scored on the other half. The control is a made-up family of unrelated
tokens, as frequent as the real members.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.manifolds.families import Family, Occurrences, Unmeasurable, firing_counts, split_family

_LEAST_GAIN = 0.01  # in F1, for which another unit joins
_MOST_CANDIDATES = 256
_SIMILAR_TOKENS = 20  # the control replaces each member by one of the tokens that are nearest to it in frequency


@dataclasses.dataclass(frozen=True)
class Splitting:
    """The units that mark a family. All shares are of its held-out tokens.

    Attributes:
        family: The family's name.
        units: The units that share the family, the main one first.
        main_f1: How well the main unit's firing marks the family.
        joint_f1: How well the firing of any of `units` does.
        silent: The share on which the main unit does not fire.
        absorbed: The share on which it does not, while another of `units` does.
        control: The same figures for a made-up family of unrelated tokens.
    """

    family: str
    units: list[int]
    main_f1: float
    joint_f1: float
    silent: float
    absorbed: float
    control: "Splitting | None" = None


def measure_splitting(encoded: EncodedCorpus, family: Family, seed: int = 0) -> Splitting:
    """Measures how a family's tokens are shared out among blocks, or latents.

    Args:
        encoded: Encoded text, from `load_codes`.
        family: One of `FAMILIES`, or a family from `load_family`.
        seed: Splits the documents, and draws the control's tokens.

    Raises:
        Unmeasurable: The family is too rare in the text.

    >>> from bsf_jax.analysis import FAMILIES, toy_codes
    >>> splitting = measure_splitting(toy_codes(), FAMILIES["months"])
    >>> splitting.units, splitting.silent
    ([0], 0.0)
    """
    found = split_family(encoded, family, seed).found
    in_first = encoded.in_first_half(seed)
    splitting = _measure(encoded, family.name, found.rows, in_first)
    if splitting is None:
        raise Unmeasurable(f"No block fires on the {family.name}.")
    unrelated = _unrelated_rows(encoded, found, np.random.default_rng(seed))
    return dataclasses.replace(splitting, control=_measure(encoded, "unrelated tokens", unrelated, in_first))


def _measure(
    encoded: EncodedCorpus, name: str, rows: Int[np.ndarray, " n"], in_first: Bool[np.ndarray, " N"]
) -> Splitting | None:
    """Measures the family whose tokens are at `rows`. Returns None if either half has nothing to measure."""
    in_family = np.zeros(encoded.num_tokens, bool)
    in_family[rows] = True
    units = _choose(encoded, in_family, in_first)
    truth = in_family[~in_first]
    if not units or not truth.any():
        return None
    tested = np.flatnonzero(~in_first)
    fires = np.array([np.isin(tested, encoded.firing(unit).rows) for unit in units])
    main_fires = fires[0]
    any_fires = fires.any(0)
    return Splitting(
        name,
        units,
        main_f1=float(_f1((main_fires & truth).sum(), main_fires.sum(), truth.sum())),
        joint_f1=float(_f1((any_fires & truth).sum(), any_fires.sum(), truth.sum())),
        silent=float((~main_fires)[truth].mean()),
        absorbed=float((any_fires & ~main_fires)[truth].mean()),
    )


def _choose(encoded: EncodedCorpus, in_family: Bool[np.ndarray, " N"], in_first: Bool[np.ndarray, " N"]) -> list[int]:
    """Adds units greedily, by the F1 that their joint firing has on the first half."""
    family_rows = np.flatnonzero(in_family & in_first)
    hits = firing_counts(encoded, family_rows)
    rough_f1 = _f1(hits, encoded.uses * in_first.mean(), len(family_rows))
    candidates = np.argsort(-rough_f1, kind="stable")[: min(_MOST_CANDIDATES, np.count_nonzero(hits))]
    rows_of_candidates = [encoded.firing(unit).rows for unit in candidates]

    chosen: list[int] = []
    is_uncovered = in_first.copy()  # no chosen unit fires there
    hits_and_firings = np.zeros(2, int)  # of the chosen units together
    score = -np.inf
    for _ in candidates:
        new_rows = [rows[is_uncovered[rows]] for rows in rows_of_candidates]
        counts = hits_and_firings + np.array([(in_family[rows].sum(), len(rows)) for rows in new_rows])
        scores = _f1(counts[:, 0], counts[:, 1], len(family_rows))
        best = scores.argmax()
        if scores[best] < score + _LEAST_GAIN:
            break
        chosen.append(int(candidates[best]))
        is_uncovered[new_rows[best]] = False
        hits_and_firings = counts[best]
        score = scores[best]
    return chosen


def _f1(right: np.ndarray, fired: np.ndarray, family_tokens: int) -> np.ndarray:
    """Returns the harmonic mean of precision and recall."""
    return 2 * right / np.maximum(fired + family_tokens, 1)


def _unrelated_rows(encoded: EncodedCorpus, found: Occurrences, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    """Replaces each member by a random token of about its frequency, and returns where those tokens occur."""
    token_ids = encoded.codes.token_ids
    frequencies = np.bincount(token_ids)
    others = np.setdiff1d(np.flatnonzero(frequencies), token_ids[found.rows])
    replacements = []
    for count in np.unique_counts(found.members).counts[: len(others)]:
        similar = others[np.argsort(np.abs(frequencies[others] - count), kind="stable")[:_SIMILAR_TOKENS]]
        replacements.append(rng.choice(similar))
        others = others[others != replacements[-1]]
    return np.flatnonzero(np.isin(token_ids, replacements) & encoded.codes.kept)
