"""Measures how far two dictionaries agree: which blocks, and which directions in them, both have found.

What comes back with another seed belongs to the model, and what does not belongs to the run. Any block lies somewhat
near a block of a large dictionary, so each figure comes with that of the second-best match, as its control.
"""

import csv
import dataclasses
import json
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int

from bsf_jax.analysis.device import NUMPY, Device
from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.geometry import Blocks, best_matches, cosines_between
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.codes import PackedCodes

CLEAR_MARGIN = 0.25  # a block "comes back" if its best match overlaps it by this much more than its second best


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Agreement:
    """For each block of the first dictionary, how well the second dictionary matches it.

    Attributes:
        sizes: The block's dimensions. An empty block has 0, no match, and zeros below.
        matches: The block of the second dictionary that overlaps it most, or -1.
        overlaps: The mean squared cosine of their principal angles, over the larger block's dimensions.
        squared_cosines: The squared cosine of each principal angle, largest first.
        directions: Row i is the direction that has the i-th angle, in the block's orthonormal coordinates.
            `directions[g] @ first.subspaces[g]` gives those directions in the model's space.
        shared_firing: Of the tokens on which the block or its match fires, the share on which both do. It is NaN if
            neither fires, and None if no codes were given.
        second_matches: The second-best match. It and the three fields after it are the control.
    """

    sizes: Int[np.ndarray, " G"]
    matches: Int[np.ndarray, " G"]
    overlaps: Float[np.ndarray, " G"]
    squared_cosines: Float[np.ndarray, "G b"]
    directions: Float[np.ndarray, "G b b"]
    shared_firing: Float[np.ndarray, " G"] | None
    second_matches: Int[np.ndarray, " G"]
    second_overlaps: Float[np.ndarray, " G"]
    second_squared_cosines: Float[np.ndarray, "G b"]
    second_shared_firing: Float[np.ndarray, " G"] | None

    def __repr__(self) -> str:
        summary = self.summary()
        overlaps = f"mean overlap {summary['overlap']:.2f}, second best {summary['second_overlap']:.2f}"
        return f"Agreement({summary['blocks']:,} blocks, {overlaps})"

    @property
    def margins(self) -> Float[np.ndarray, " G"]:
        """Each block's overlap, net of its second-best match. Trust the blocks whose margins are large."""
        return self.overlaps - self.second_overlaps

    def summary(self) -> dict[str, Any]:
        """Returns the means over blocks, as plain values for JSON."""
        exists = self.sizes > 0
        has_angle = np.arange(self.sizes.max()) < self.sizes[:, None]

        def mean_by_angle(values: Float[np.ndarray, "G b"]) -> list[float]:
            return values[:, : self.sizes.max()].mean(0, where=has_angle).tolist()

        def mean_firing(values: Float[np.ndarray, " G"] | None) -> float | None:
            return None if values is None or np.isnan(values).all() else float(np.nanmean(values))

        return {
            "blocks": int(exists.sum()),
            "overlap": float(self.overlaps[exists].mean()),
            "second_overlap": float(self.second_overlaps[exists].mean()),
            "margin": float(self.margins[exists].mean()),
            "come_back": float((self.margins[exists] >= CLEAR_MARGIN).mean()),
            "squared_cosines": mean_by_angle(self.squared_cosines),
            "second_squared_cosines": mean_by_angle(self.second_squared_cosines),
            "shared_firing": mean_firing(self.shared_firing),
            "second_shared_firing": mean_firing(self.second_shared_firing),
        }

    def save_table(self, path: paths.PathLike) -> None:
        """Writes a CSV file with a row for each block that is not empty. `docs/evaluation.md` lists its columns."""
        columns = {
            "block": np.arange(len(self.sizes)),
            "size": self.sizes,
            "match": self.matches,
            "overlap": self.overlaps,
            "second_match": self.second_matches,
            "second_overlap": self.second_overlaps,
            "margin": self.margins,
            "shared_firing": self.shared_firing,
            "second_shared_firing": self.second_shared_firing,
            **{f"squared_cosine_{i}": values for i, values in enumerate(self.squared_cosines.T, 1)},
            **{f"direction_{i}": values for i, values in enumerate(self.directions.swapaxes(0, 1), 1)},
        }
        cells = {name: map(_as_cell, values[self.sizes > 0]) for name, values in columns.items() if values is not None}
        target = paths.to_path(path)
        paths.make_folder(target.parent)
        with files.replacing(target) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(cells), *zip(*cells.values(), strict=True)])


def compare_dictionaries(
    first: Dictionary | EncodedCorpus,
    second: Dictionary | EncodedCorpus,
    codes: tuple[PackedCodes, PackedCodes] | None = None,
    device: Device = NUMPY,
) -> Agreement:
    """Finds each block's best match in another dictionary of the same activations.

    The two may differ in kind, in their number of blocks and in their block sizes. Between two SAEs, latents that
    point in opposite directions do not match.

    Args:
        first: The dictionary whose blocks are looked for, or its encoded text.
        second: The dictionary in which they are looked for, or its encoded text.
        codes: The two dictionaries' codes of the same tokens, for shared firing. By default, those of `first` and
            `second`, if both are encoded text of the same tokens.
        device: Where the search runs. It takes time as (G b)² d.

    >>> from bsf_jax.analysis import toy_codes
    >>> agreement = compare_dictionaries(toy_codes(), toy_codes())
    >>> agreement.matches.tolist(), agreement.margins.round(2).tolist(), agreement.shared_firing.tolist()
    ([0, 1, 2, 3], [1.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 1.0])
    """
    if codes is None and isinstance(first, EncodedCorpus) and isinstance(second, EncodedCorpus):
        codes = (first.codes, second.codes) if have_same_tokens(first.codes, second.codes) else None
    ours = _dictionary_in(first, "first")
    theirs = _dictionary_in(second, "second")
    check_comparable(ours, theirs)

    our_blocks = Blocks(ours, np.arange(len(ours.sizes)))
    found = best_matches(our_blocks, Blocks(theirs, np.flatnonzero(theirs.sizes)), 2, device)
    matches = np.where(ours.sizes[:, None] > 0, found.blocks, -1)
    overlaps = found.overlaps.clip(0)
    cosines = cosines_between(our_blocks, theirs, found.blocks) * (overlaps > 0)[..., None, None]
    squared_cosines, directions = _principal_angles(ours, cosines)
    shared_firing = (None, None) if codes is None else _shared_firing(codes, ours, theirs, matches).T
    return Agreement(
        sizes=ours.sizes,
        matches=matches[:, 0],
        overlaps=overlaps[:, 0],
        squared_cosines=squared_cosines[:, 0],
        directions=directions[:, 0],
        shared_firing=shared_firing[0],
        second_matches=matches[:, 1],
        second_overlaps=overlaps[:, 1],
        second_squared_cosines=squared_cosines[:, 1],
        second_shared_firing=shared_firing[1],
    )


def check_comparable(first: Dictionary, second: Dictionary) -> None:
    """Raises a `BsfError` unless both dictionaries read the same activations, as far as they record it."""
    widths = (first.frames.shape[2], second.frames.shape[2])
    if widths[0] != widths[1]:
        raise BsfError(
            f"The dictionaries cannot be compared: their activations have widths {widths[0]} and {widths[1]}."
        )
    if first.site and second.site and not first.site.matches(second.site):
        raise BsfError(
            f"The dictionaries cannot be compared: the first reads {first.site.describe()}, "
            f"and the second reads {second.site.describe()}."
        )
    if np.count_nonzero(second.sizes) < 2 or not first.sizes.any():
        raise BsfError("The first dictionary needs a block that is not empty, and the second needs two.")


def have_same_tokens(first: PackedCodes, second: PackedCodes) -> bool:
    """Says whether two sets of codes are of the same tokens, as far as the shorter goes."""
    count = min(len(first.token_ids), len(second.token_ids))
    return np.array_equal(first.token_ids[:count], second.token_ids[:count])


def _as_cell(value: np.ndarray) -> str:
    """Writes a number or a direction as JSON, and NaN as nothing."""
    return "" if np.isnan(value).any() else json.dumps(value.round(4).tolist())


def _dictionary_in(argument: Dictionary | EncodedCorpus, name: str) -> Dictionary:
    if isinstance(argument, EncodedCorpus):
        return argument.dictionary
    if not isinstance(argument, Dictionary):
        raise BsfError(f"`{name}` must come from load_dictionary or load_codes, and it is {argument!r:.60}.")
    return argument


def _principal_angles(
    ours: Dictionary, cosines: Float[np.ndarray, "G 2 b b2"]
) -> tuple[Float[np.ndarray, "G 2 b"], Float[np.ndarray, "G 2 b b"]]:
    """Returns the squared cosines of the principal angles, largest first, and our direction for each."""
    # Adding 1 along a block's real rows keeps them apart from a small block's rows of zeros, even at a right angle.
    real_rows = ours.subspaces @ ours.subspaces.mT
    values, vectors = np.linalg.eigh(cosines @ cosines.mT + real_rows[:, None])
    values = values[..., ::-1]
    directions = vectors.mT[..., ::-1, :] * (values > 0.5)[..., None]
    return (values - 1).clip(0, 1), directions


def _shared_firing(
    codes: tuple[PackedCodes, PackedCodes], ours: Dictionary, theirs: Dictionary, matches: Int[np.ndarray, "G 2"]
) -> Float[np.ndarray, "G 2"]:
    """Returns the Jaccard index of each block's tokens with those of each of its matches."""
    if not have_same_tokens(*codes):
        raise BsfError("`codes` must be the two dictionaries' codes of the same tokens.")
    count = min(len(each.kept) for each in codes)
    tokens = np.flatnonzero(codes[0].kept[:count] & codes[1].kept[:count])

    def tokens_by_block(packed: PackedCodes, dictionary: Dictionary) -> list[np.ndarray]:
        entries = (np.ones(len(packed.blocks), bool), packed.blocks, packed.edges)
        fires = scipy.sparse.csr_array(entries, (len(packed.kept), len(dictionary.frames)))[tokens].tocsc()
        return np.split(fires.indices, fires.indptr[1:-1])

    our_tokens = tokens_by_block(codes[0], ours)
    their_tokens = tokens_by_block(codes[1], theirs)
    shared = np.full(matches.shape, np.nan)
    for (block, rank), match in np.ndenumerate(matches):
        uses = len(our_tokens[block]) + len(their_tokens[match])
        if match >= 0 and uses:
            both = len(np.intersect1d(our_tokens[block], their_tokens[match], assume_unique=True))
            shared[block, rank] = both / (uses - both)
    return shared
