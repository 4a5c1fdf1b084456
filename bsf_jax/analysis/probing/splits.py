"""Labelled tokens, and their split into training and test data."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.dictionary import Dictionary, slices
from bsf_jax.analysis.probing.features import DenseUnits, SparseUnits
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes

FEWEST_GROUPS = 10
_TOKENS_TO_STANDARDISE_BY = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledTokens:
    """N tokens with their codes and labels: all that a comparison of probes needs.

    Attributes:
        dictionary: The dictionary that made the codes.
        codes: A row for each token. Masked tokens are left out of every probe.
        labels: -1 for a token to leave out, 0 for one outside every labelled span, 1 for negative and 2 for positive.
        groups: Each token's document or topic. A group is never divided between training and test.
        positions: Each token's place in its text, counted from 0.
        residuals: The raw activations. With them, the comparison also has probes that use no dictionary.
        sae: An SAE and its codes for the same tokens. With it, the comparison also has a probe on latents.
    """

    dictionary: Dictionary
    codes: PackedCodes
    labels: Int[np.ndarray, " N"]
    groups: Int[np.ndarray, " N"]
    positions: Int[np.ndarray, " N"]
    residuals: Float[np.ndarray, "N d"] | None = None
    sae: tuple[Dictionary, PackedCodes] | None = None

    def in_test(self, seed: int) -> Bool[np.ndarray, " N"]:
        """Says which tokens are in the test split, which is a random half of the groups."""
        names, group_numbers = np.unique(self.groups, return_inverse=True)
        check_enough_groups(len(names))
        is_test_group = np.random.default_rng(seed).permutation(len(names)) % 2 == 1
        return is_test_group[group_numbers]


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The training tokens or the test tokens, in each form that a probe may read."""

    rows: Int[np.ndarray, " n"]  # of the `LabelledTokens`
    labels: np.ndarray
    groups: Int[np.ndarray, " n"]
    blocks: SparseUnits
    latents: SparseUnits | None  # the SAE's
    dimensions: DenseUnits | None  # of the activations, standardised with the training split's statistics
    deviations: Float[np.ndarray, " d"] | None  # what each dimension was divided by
    positions: DenseUnits  # a token's position, and its logarithm

    @property
    def in_validation(self) -> Bool[np.ndarray, " n"]:
        """Marks a quarter of the groups. A penalty is tuned on that part of the training split."""
        _, group_numbers = np.unique(self.groups, return_inverse=True)
        return group_numbers % 4 == 0


def check_enough_groups(count: int) -> None:
    """Raises a `BsfError` if there are too few groups to split."""
    if count < FEWEST_GROUPS:
        raise BsfError(f"The labels cover {count} documents or topics. A split by document needs {FEWEST_GROUPS}.")


def split_rows(
    data: LabelledTokens, is_used: Bool[np.ndarray, " N"], seed: int
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " m"]]:
    """Returns the training rows and the test rows, among the tokens that are used and not masked."""
    in_test = data.in_test(seed)
    is_used = is_used & data.codes.kept
    return np.flatnonzero(is_used & ~in_test), np.flatnonzero(is_used & in_test)


def make_splits(
    data: LabelledTokens, train_rows: Int[np.ndarray, " n"], test_rows: Int[np.ndarray, " m"]
) -> tuple[Split, Split]:
    """Returns the training split and the test split."""
    mean = None
    deviations = None
    if data.residuals is not None:
        stride = 1 + len(train_rows) // _TOKENS_TO_STANDARDISE_BY
        sample = data.residuals[train_rows[::stride]].astype(np.float32)
        mean = sample.mean(0)
        deviations = sample.std(0)
        deviations[deviations == 0] = 1
    return _split_of(data, train_rows, mean, deviations), _split_of(data, test_rows, mean, deviations)


def _split_of(
    data: LabelledTokens, rows: Int[np.ndarray, " n"], mean: np.ndarray | None, deviations: np.ndarray | None
) -> Split:
    latents = None
    if data.sae:
        sae, sae_codes = data.sae
        latents = SparseUnits.of_codes(sae_codes, len(sae.frames), rows)
    dimensions = None
    if data.residuals is not None:
        standardised = np.empty((len(rows), data.residuals.shape[1]), np.float32)
        for part in slices(*standardised.shape):
            standardised[part] = (data.residuals[rows[part]].astype(np.float32) - mean) / deviations
        dimensions = DenseUnits(standardised)
    positions = data.positions[rows]
    return Split(
        rows=rows,
        labels=data.labels[rows],
        groups=data.groups[rows],
        blocks=SparseUnits.of_codes(data.codes, len(data.dictionary.frames), rows),
        latents=latents,
        dimensions=dimensions,
        deviations=deviations,
        positions=DenseUnits(np.column_stack([positions, np.log1p(positions)]).astype(np.float32)),
    )
