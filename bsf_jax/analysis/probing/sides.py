"""Labelled tokens, and the two sides that a task splits them into."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.dictionary import Dictionary, slices
from bsf_jax.analysis.probing.features import Units
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.label_words import FILLER, NEGATIVE, POSITIVE

TASKS = {"all_tokens": FILLER, "claims_only": NEGATIVE}  # the lowest label that each task takes
FEWEST_GROUPS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledTokens:
    dictionary: Dictionary
    codes: PackedCodes
    labels: Int[np.ndarray, " N"]  # -1 left out, 0 filler, 1 negative, 2 positive
    groups: Int[np.ndarray, " N"]  # documents or topics
    positions: Int[np.ndarray, " N"]  # in the answer
    residuals: Float[np.ndarray, "N d"] | None = None
    sae: tuple[Dictionary, PackedCodes] | None = None

    def in_test(self, seed: int) -> Bool[np.ndarray, " N"]:
        """Half of the groups."""
        names, of = np.unique(self.groups, return_inverse=True)
        check_enough(self.labels, len(names))
        return (np.random.default_rng(seed).permutation(len(names)) % 2 == 1)[of]


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    rows: Int[np.ndarray, " n"]
    y: Bool[np.ndarray, " n"]
    is_claim: Bool[np.ndarray, " n"]
    blocks: Units
    x: Float[np.ndarray, "n d"] | None  # the residual stream, standardised as on the training side
    spreads: Float[np.ndarray, " d"]


def check_enough(labels: Int[np.ndarray, " N"], groups: int) -> None:
    """Raises a `BsfError` if the labels have one class, or too few groups to split."""
    if not (labels == POSITIVE).any() or not np.isin(labels, (FILLER, NEGATIVE)).any():
        lacking = "everything is" if (labels == POSITIVE).any() else "nothing is"
        raise BsfError(f"The labels have one class only: {lacking} labelled as the class to detect.")
    if groups < FEWEST_GROUPS:
        raise BsfError(f"The labels cover {groups} documents or topics. A split by document needs {FEWEST_GROUPS}.")


def split(data: LabelledTokens, task: str, seed: int) -> tuple[Side, Side]:
    """Raises a `BsfError` if either side has one class only."""
    in_test, is_used = data.in_test(seed), (data.labels >= TASKS[task]) & data.codes.kept
    halves = [np.flatnonzero(is_used & (in_test == side)) for side in (False, True)]
    for name, rows in zip(("training", "test"), halves, strict=True):
        if len(np.unique(data.labels[rows] == POSITIVE)) < 2:
            raise BsfError(
                f"The task {task} has one class only on its {name} side. Label more groups, or try another --seed."
            )
    sides, mean, spreads = [], np.zeros(1), np.ones(1)
    if data.residuals is not None:
        sample = data.residuals[halves[0][:: 1 + len(halves[0]) // 2**14]].astype(np.float32)
        mean, spreads = sample.mean(0), np.where(sample.std(0) > 0, sample.std(0), 1)
    for rows in halves:
        x = None if data.residuals is None else np.empty((len(rows), len(mean)), np.float32)
        if data.residuals is not None and x is not None:
            for some in slices(*x.shape):
                x[some] = (data.residuals[rows[some]].astype(np.float32) - mean) / spreads
        blocks = Units.of_codes(data.codes, len(data.dictionary.frames), rows)
        sides.append(Side(rows, data.labels[rows] == POSITIVE, data.labels[rows] >= NEGATIVE, blocks, x, spreads))
    return sides[0], sides[1]
