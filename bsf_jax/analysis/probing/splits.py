"""Labelled tokens, and their split into training and test data."""

import dataclasses
import functools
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


class LabelledSplit:
    """The training tokens or the test tokens, in each form that a probe may read. A form is made when it is needed."""

    def __init__(self, data: LabelledTokens, rows: Int[np.ndarray, " n"], training_rows: Int[np.ndarray, " m"]):
        self.data = data
        self.rows = rows
        self.labels = data.labels[rows]
        self.groups = data.groups[rows]
        self.token_ids = data.codes.token_ids[rows]
        positions = data.positions[rows]
        self.positions = DenseUnits(np.column_stack([positions, np.log1p(positions)]).astype(np.float32))
        self._training_rows = training_rows

    @functools.cached_property
    def blocks(self) -> SparseUnits:
        """The dictionary's codes."""
        return SparseUnits.of_codes(self.data.codes, len(self.data.dictionary.frames), self.rows)

    @functools.cached_property
    def norms(self) -> SparseUnits:
        """The same blocks with one coordinate each: the length of the code."""
        lengths = np.sqrt(np.einsum("nb,nb->n", self.blocks.coordinates, self.blocks.coordinates))
        return dataclasses.replace(self.blocks, coordinates=lengths[:, None])

    @functools.cached_property
    def latents(self) -> SparseUnits | None:
        """The SAE's codes, if there is one."""
        if not self.data.sae:
            return None
        sae, codes = self.data.sae
        return SparseUnits.of_codes(codes, len(sae.frames), self.rows)

    @functools.cached_property
    def dimensions(self) -> DenseUnits | None:
        """The activations, if they are known, standardised with the training split's statistics."""
        x = self.data.residuals
        if x is None:
            return None
        sample = x[self._training_rows[:: 1 + len(self._training_rows) // _TOKENS_TO_STANDARDISE_BY]].astype(np.float32)
        mean = sample.mean(0)
        deviations = sample.std(0)
        deviations[deviations == 0] = 1
        standardised = np.empty((len(self.rows), x.shape[1]), np.float32)
        for part in slices(*standardised.shape):
            standardised[part] = (x[self.rows[part]].astype(np.float32) - mean) / deviations
        return DenseUnits(standardised, deviations)

    @property
    def in_validation(self) -> Bool[np.ndarray, " n"]:
        """Marks a quarter of the groups. A penalty is tuned on that part of the training split."""
        _, group_numbers = np.unique(self.groups, return_inverse=True)
        return group_numbers % 4 == 0


def split_in_two(
    data: LabelledTokens, is_used: Bool[np.ndarray, " N"], seed: int
) -> tuple[LabelledSplit, LabelledSplit]:
    """Returns the training split and the test split of the tokens that are used and kept."""
    in_test = data.in_test(seed)
    is_used = is_used & data.codes.kept
    training_rows = np.flatnonzero(is_used & ~in_test)
    test_rows = np.flatnonzero(is_used & in_test)
    return LabelledSplit(data, training_rows, training_rows), LabelledSplit(data, test_rows, training_rows)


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
