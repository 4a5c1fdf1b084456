"""Labelled tokens, and their split into training and test data."""

import dataclasses
import typing
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.analysis.dictionary import Dictionary, slices
from bsf_jax.analysis.probing.features import DenseUnits, SparseUnits
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.readers.label_words import POSITIVE, LabelKind

FEWEST_GROUPS = 10
_TOKENS_TO_STANDARDISE_BY = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledTokens:
    """N tokens with their codes and labels: all that a comparison of probes needs. A row may also be a pooled span.

    Attributes:
        dictionary: The dictionary that made the codes.
        codes: A row for each token. A row that is not `kept` is left out of every probe.
        labels: For two classes: 0 for a token outside every labelled span, 1 for negative and 2 for positive.
            For many classes: each token's class, counted from 0. For a number: its value.
            A token is left out if its class is -1, or its number is NaN.
        groups: Each token's document or topic. A group is never divided between training and test.
        positions: Each token's place in its text, counted from 0.
        residuals: The raw activations. With them, the comparison also has probes that use no dictionary.
        sae: An SAE and its codes for the same tokens. With it, the comparison also has a probe on latents.
        kind: What the labels are: "two_classes", "many_classes" or "number".
        classes: The names of the classes, if they have any. Of two, the negative one is first.
    """

    dictionary: Dictionary
    codes: PackedCodes
    labels: Int[np.ndarray, " N"] | Float[np.ndarray, " N"]
    groups: Int[np.ndarray, " N"]
    positions: Int[np.ndarray, " N"]
    residuals: Float[np.ndarray, "N d"] | None = None
    sae: tuple[Dictionary, PackedCodes] | None = None
    kind: LabelKind = "two_classes"
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.kind not in typing.get_args(LabelKind):
            raise BsfError(f"kind must be one of {typing.get_args(LabelKind)}, not {self.kind!r}.")
        if not isinstance(self.codes, PackedCodes):
            raise BsfError(f"codes must be `PackedCodes`, not {type(self.codes).__name__}. See `from_activations`.")
        count = len(self.codes.kept)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["labels", "groups", "positions"], (count,))
        if self.residuals is not None:
            shapes["residuals"] = (count, self.dictionary.frames.shape[2])
        for name, shape in shapes.items():
            value = getattr(self, name)
            if not isinstance(value, np.ndarray) or value.shape != shape:
                found = value.shape if isinstance(value, np.ndarray) else type(value).__name__
                raise BsfError(f"{name} must be a NumPy array of shape {shape}, not {found}.")
        self._check_labels()

    @classmethod
    def from_activations(
        cls,
        dictionary: Dictionary,
        x: Float[np.ndarray, "N d"],
        labels: Int[np.ndarray, " N"] | Float[np.ndarray, " N"],
        groups: Int[np.ndarray, " N"],
        kind: LabelKind = "two_classes",
        classes: Sequence[str] = (),
    ) -> "LabelledTokens":
        """Encodes raw activations `x`. The other arguments are as described for the class. Positions are all 0."""
        codes = encode_unnamed(dictionary, x, is_token(dictionary, x))
        positions = np.zeros(len(x), int)
        return cls(
            dictionary, codes, np.asarray(labels), np.asarray(groups), positions, np.asarray(x), None, kind, classes
        )

    def without_baselines(self) -> "LabelledTokens":
        """Returns the same tokens with no raw activations and no SAE, for a probe that reads only blocks."""
        return dataclasses.replace(self, residuals=None, sae=None)

    def in_test(self, seed: int) -> Bool[np.ndarray, " N"]:
        """Says which tokens are in the test split, which is a random half of the groups."""
        names, group_numbers = np.unique(self.groups, return_inverse=True)
        check_enough_groups(len(names))
        is_test_group = np.random.default_rng(seed).permutation(len(names)) % 2 == 1
        return is_test_group[group_numbers]

    def _check_labels(self) -> None:
        if self.kind == "number":
            if self.labels.dtype.kind not in "fiu" or np.isinf(self.labels).any():
                raise BsfError("labels must be finite numbers, or NaN for a token to leave out.")
            return
        if self.labels.dtype.kind not in "iu":
            raise BsfError(f"labels must be integers, not {self.labels.dtype}. For a number, pass kind='number'.")
        highest = self.labels.max(initial=0)
        if self.kind == "two_classes" and highest > POSITIVE:
            raise BsfError(f"labels must be -1, 0, 1 or 2, not {highest}. Or pass kind='many_classes' or 'number'.")
        if self.kind == "many_classes" and self.classes and highest >= len(self.classes):
            raise BsfError(f"labels go up to {highest}, and classes has only {len(self.classes)} names.")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The training tokens or the test tokens, in each form that a probe may read."""

    rows: Int[np.ndarray, " n"]  # of the `LabelledTokens`
    labels: np.ndarray
    groups: Int[np.ndarray, " n"]
    token_ids: Int[np.ndarray, " n"]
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

    def shares_tokens_with(self, other: "Split") -> bool:
        """Says whether some token is in both splits. If none is, a probe cannot gain by remembering tokens."""
        return bool(np.isin(self.token_ids[self.token_ids >= 0], other.token_ids).any())


def is_token(dictionary: Dictionary, x: Float[np.ndarray, "N d"]) -> Bool[np.ndarray, " N"]:
    """Says which rows a probe reads: all but padding, which is zeros. Unlike training, it reads outlying norms."""
    unlimited = dictionary.normalization._replace(max_norm=np.finfo(np.float32).max)
    return dataclasses.replace(dictionary, normalization=unlimited).keeps(x)


def encode_unnamed(dictionary: Dictionary, x: Float[np.ndarray, "N d"], kept: Bool[np.ndarray, " N"]) -> PackedCodes:
    """Encodes the `kept` rows of raw activations whose tokens, documents and positions are not known."""
    codes = dictionary.encode(np.asarray(x)[kept])
    unknown = np.full(len(kept), -1)
    return PackedCodes.pack(codes, kept, unknown, unknown, unknown)


def check_enough_groups(count: int) -> None:
    """Raises a `BsfError` if there are too few groups to split."""
    if count < FEWEST_GROUPS:
        raise BsfError(
            f"The labels cover {count} documents or topics, and holding half of them out needs {FEWEST_GROUPS}. "
            "Label more, or name a field with more values in --group-by, such as the text's own."
        )


def split_rows(
    data: LabelledTokens, is_used: Bool[np.ndarray, " N"], seed: int
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " m"]]:
    """Returns the training rows and the test rows, among the tokens that are used and kept."""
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
        token_ids=data.codes.token_ids[rows],
        blocks=SparseUnits.of_codes(data.codes, len(data.dictionary.frames), rows),
        latents=latents,
        dimensions=dimensions,
        deviations=deviations,
        positions=DenseUnits(np.column_stack([positions, np.log1p(positions)]).astype(np.float32)),
    )
