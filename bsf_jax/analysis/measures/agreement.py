"""Measures how far two dictionaries agree: which blocks, and which directions in them, both have found.

What comes back with another seed belongs to the model, and what does not belongs to the run. Any block lies somewhat
near a block of a large dictionary, so each figure comes with that of the second-best match, as its control.
"""

import csv
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.dictionary import Dictionary, slices
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.codes import PackedCodes

CLEAR_MARGIN = 0.25  # a block "comes back" if its best match overlaps it by this much more than its second best
_COSINES_AT_ONCE = 2**26  # 256 MiB
_SHORTLIST = 4  # matches are shortlisted in float32, and ranked in float64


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
        }
        if self.shared_firing is not None and self.second_shared_firing is not None:
            columns["shared_firing"] = self.shared_firing
            columns["second_shared_firing"] = self.second_shared_firing
        columns |= {f"squared_cosine_{i + 1}": values for i, values in enumerate(self.squared_cosines.T)}
        cells = [[_as_cell(value) for value in values[self.sizes > 0].tolist()] for values in columns.values()]
        for i in range(self.directions.shape[1]):
            directions = self.directions[self.sizes > 0, i].tolist()
            cells.append([json.dumps([round(value, 4) for value in direction]) for direction in directions])
        header = [*columns, *(f"direction_{i + 1}" for i in range(self.directions.shape[1]))]
        target = paths.to_path(path)
        paths.make_folder(target.parent)
        with files.replacing(target) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *zip(*cells, strict=True)])


def compare_dictionaries(
    first: Dictionary | EncodedCorpus,
    second: Dictionary | EncodedCorpus,
    codes: tuple[PackedCodes, PackedCodes] | None = None,
    to_device: Callable[[np.ndarray], Any] = np.asarray,
) -> Agreement:
    """Finds each block's best match in another dictionary of the same activations.

    The two may differ in kind, in their number of blocks and in their block sizes. Between two SAEs, latents that
    point in opposite directions do not match.

    Args:
        first: The dictionary whose blocks are looked for, or its encoded text.
        second: The dictionary in which they are looked for, or its encoded text.
        codes: The two dictionaries' codes of the same tokens, for shared firing. By default, those of `first` and
            `second`, if both are encoded text of the same tokens.
        to_device: Pass `jax.device_put` to run the search on an accelerator. It takes time as (G b)² d.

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

    candidates = _shortlist(ours, theirs, to_device)
    cosines = _cosines(ours, theirs, candidates)
    overlaps = (cosines**2).sum((2, 3)) / np.maximum(ours.sizes[:, None], theirs.sizes[candidates]).clip(1)
    ranking = np.argsort(-overlaps, axis=1, kind="stable")
    blocks = np.arange(len(ours.sizes))
    best = (blocks, ranking[:, 0])
    second_best = (blocks, ranking[:, 1])
    matches = np.where(ours.sizes > 0, candidates[best], -1)
    second_matches = np.where(ours.sizes > 0, candidates[second_best], -1)
    squared_cosines, directions = _principal_angles(ours, cosines[best])
    firing = None if codes is None else _firing_matrices(codes, ours, theirs)
    return Agreement(
        sizes=ours.sizes,
        matches=matches,
        overlaps=overlaps[best],
        squared_cosines=squared_cosines,
        directions=directions,
        shared_firing=None if firing is None else _shared_firing(*firing, matches),
        second_matches=second_matches,
        second_overlaps=overlaps[second_best],
        second_squared_cosines=_principal_angles(ours, cosines[second_best])[0],
        second_shared_firing=None if firing is None else _shared_firing(*firing, second_matches),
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


def _as_cell(value: float) -> str:
    return "" if np.isnan(value) else str(round(value, 4))


def _dictionary_in(argument: Dictionary | EncodedCorpus, name: str) -> Dictionary:
    if isinstance(argument, EncodedCorpus):
        return argument.dictionary
    if not isinstance(argument, Dictionary):
        raise BsfError(f"`{name}` must come from load_dictionary or load_codes, and it is {argument!r:.60}.")
    return argument


def _are_signed(ours: Dictionary, theirs: Dictionary) -> bool:
    """Says whether opposite directions differ. They do only where no code is ever negative."""
    return ours.traits.is_rectified and theirs.traits.is_rectified


def _shortlist(ours: Dictionary, theirs: Dictionary, to_device: Callable[[np.ndarray], Any]) -> Int[np.ndarray, "G c"]:
    """Returns the few blocks of `theirs` that overlap each of ours most. It takes a few of our blocks at a time."""
    num_blocks, size, width = ours.frames.shape
    their_blocks, their_size, _ = theirs.frames.shape
    their_rows = to_device(theirs.subspaces.reshape(-1, width))
    count = min(_SHORTLIST, int(np.count_nonzero(theirs.sizes)))
    step = max(1, _COSINES_AT_ONCE // (size * len(their_rows)))
    candidates = np.empty((num_blocks, count), int)
    for start in tqdm(range(0, num_blocks, step), desc="Matching blocks", unit="batch", delay=5, leave=False):
        blocks = slice(start, start + step)
        cosines = their_rows @ ours.subspaces[blocks].reshape(-1, width).T
        cosines *= abs(cosines) if _are_signed(ours, theirs) else cosines
        by_our_row = cosines.reshape(their_blocks, their_size, -1).sum(1).T
        sums = np.asarray(by_our_row.reshape(-1, size, their_blocks).sum(1))
        overlaps = sums / np.maximum(ours.sizes[blocks, None], theirs.sizes).clip(1).astype(np.float32)
        overlaps[:, theirs.sizes == 0] = -np.inf
        candidates[blocks] = np.argpartition(overlaps, -count, axis=1)[:, -count:]
    return np.sort(candidates)  # so that a tie goes to the lower id


def _cosines(ours: Dictionary, theirs: Dictionary, candidates: Int[np.ndarray, "G c"]) -> Float[np.ndarray, "G c b b2"]:
    """Returns, in float64, the cosines between each block's rows and those of each of its candidates."""
    cosines = np.empty((*candidates.shape, ours.frames.shape[1], theirs.frames.shape[1]))
    floats_per_block = 4 * (ours.frames[0].size + candidates.shape[1] * theirs.frames[0].size)
    for blocks in slices(len(candidates), floats_per_block):
        our_rows = ours.subspaces[blocks, None].astype(np.float64)
        cosines[blocks] = our_rows @ theirs.subspaces[candidates[blocks]].astype(np.float64).mT
    return cosines.clip(0) if _are_signed(ours, theirs) else cosines


def _principal_angles(
    ours: Dictionary, cosines: Float[np.ndarray, "G b b2"]
) -> tuple[Float[np.ndarray, "G b"], Float[np.ndarray, "G b b"]]:
    """Returns the squared cosines of the principal angles, largest first, and our direction for each."""
    # Adding 1 along a block's real rows keeps them apart from a small block's rows of zeros, even at a right angle.
    real_rows = ours.subspaces @ ours.subspaces.mT
    values, vectors = np.linalg.eigh(cosines @ cosines.mT + real_rows)
    values = values[:, ::-1]
    directions = vectors.mT[:, ::-1] * (values > 0.5)[..., None]
    return (values - 1).clip(0, 1), directions


def _firing_matrices(codes: tuple[PackedCodes, PackedCodes], ours: Dictionary, theirs: Dictionary) -> tuple[Any, Any]:
    """Returns, for each dictionary, a sparse matrix [G, N] that is true where a block fires on a token."""
    if not have_same_tokens(*codes):
        raise BsfError("`codes` must be the two dictionaries' codes of the same tokens.")
    count = min(len(each.kept) for each in codes)
    tokens = np.flatnonzero(codes[0].kept[:count] & codes[1].kept[:count])

    def firing(packed: PackedCodes, dictionary: Dictionary) -> Any:
        entries = (np.ones(len(packed.blocks), bool), packed.blocks, packed.edges)
        return scipy.sparse.csr_array(entries, (len(packed.kept), len(dictionary.frames)))[tokens].T.tocsr()

    return firing(codes[0], ours), firing(codes[1], theirs)


def _shared_firing(ours: Any, theirs: Any, matches: Int[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """Returns the Jaccard index of each block's tokens with its match's."""
    shared = np.full(len(matches), np.nan)
    for block in np.flatnonzero(matches >= 0):
        our_tokens = ours.indices[ours.indptr[block] : ours.indptr[block + 1]]
        their_tokens = theirs.indices[theirs.indptr[matches[block]] : theirs.indptr[matches[block] + 1]]
        both = len(np.intersect1d(our_tokens, their_tokens, assume_unique=True))
        if either := len(our_tokens) + len(their_tokens) - both:
            shared[block] = both / either
    return shared
