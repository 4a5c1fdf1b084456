"""Decides what a review changes. It sees only small arrays, in NumPy.

Training depends on a block's rows, and not only on their span: the first row leads selection while blocks grow, and the
retraction treats the rows in order. So no order, sign or basis is left to the eigensolver and its rounding.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.training.adaptive.evidence import Evidence

_PRICE = 2.0  # of a dimension, each time that it is used, in units of the residual's variance in one dimension
_CANDIDATE_DISCOUNT = 0.5  # a candidate row bids the most that it could save, and a real row bids what it does save
_MERGE_FROM = 0.7  # the share of a block that lies inside another
_DISTINCT_FROM = 0.3  # 1 - cosine, at which two merged directions stay two
_SPLIT_FROM = 0.8  # the test gives 1 if every code lies wholly in one of two subspaces, and 0.5 for a circle
_FEWEST_USES_TO_SPLIT = 100


class Changes(NamedTuple):
    """Each block's new rows, as a mixture of its own rows, its candidate row and, for a few, another block's rows."""

    own: Float[np.ndarray, "G b b"]
    candidate: Float[np.ndarray, "G b 1"]
    targets: Int[np.ndarray, " moves"]  # the blocks that borrow rows; G where a move is not used
    sources: Int[np.ndarray, " moves"]  # the blocks that they borrow from
    borrowed: Float[np.ndarray, "moves b b"]
    is_born: Bool[np.ndarray, " G"]
    sizes: Int[np.ndarray, " G"]


class _Split(NamedTuple):
    clarity: float
    block: int
    stays: Float[np.ndarray, "rows b"]
    leaves: Float[np.ndarray, "rows b"]


def blank_changes(sizes: Int[np.ndarray, " G"], largest_size: int) -> Changes:
    """Returns arrays of the right shapes, to be filled in. The number of moves is fixed, so nothing recompiles."""
    num_blocks = len(sizes)
    moves = min(num_blocks, 8 + num_blocks // 32)
    return Changes(
        own=np.zeros((num_blocks, largest_size, largest_size), np.float32),
        candidate=np.zeros((num_blocks, largest_size, 1), np.float32),
        targets=np.full(moves, num_blocks, np.int32),
        sources=np.zeros(moves, np.int32),
        borrowed=np.zeros((moves, largest_size, largest_size), np.float32),
        is_born=np.zeros(num_blocks, bool),
        sizes=sizes.astype(np.int32),
    )


def decide(
    evidence: Evidence,
    sizes: Int[np.ndarray, " G"],
    others: Int[np.ndarray, " G"],
    cosines: Float[np.ndarray, "G b b"],
    budget: int,
    may_grow: bool,
    may_add: bool,
) -> tuple[Changes, dict[str, int]]:
    """Merges, then splits, then gives the dimensions to the rows that save the most error. Also counts each change.

    `others` is each block's nearest neighbour, and `cosines` are those between the rows of the two.
    """
    changes = blank_changes(sizes, cosines.shape[1])
    is_changed = np.zeros(len(sizes), bool)
    moves = iter(range(len(changes.targets)))
    counts = {"merged": 0, "split": 0}

    for (kept, freed, rows), move in zip(_merges(evidence, sizes, others, cosines, is_changed), moves, strict=False):
        own, borrowed = np.split(rows, 2, axis=1)
        changes.own[kept, : len(rows)] = own
        _borrow(changes, move, kept, freed, borrowed)
        changes.sizes[freed] = 0
        is_changed[[kept, freed]] = True
        counts["merged"] += 1

    free_blocks = np.flatnonzero(sizes == 0).tolist()
    for split, new, move in zip(_splits(evidence, sizes, is_changed), free_blocks, moves, strict=False):
        changes.own[split.block, : len(split.stays)] = split.stays
        changes.sizes[split.block] = len(split.stays)
        _borrow(changes, move, new, split.block, split.leaves)
        is_changed[[split.block, new]] = True
        counts["split"] += 1

    bidders = np.flatnonzero(~is_changed & (sizes > 0))
    counts |= _auction(changes, evidence, bidders, budget - changes.sizes[is_changed].sum(), may_grow)

    spare_dimensions = max(0, budget - changes.sizes.sum()) if may_add else 0
    born = np.flatnonzero(~is_changed & (changes.sizes == 0))[:spare_dimensions]
    changes.is_born[born] = True
    changes.sizes[born] = 1
    counts["born"] = len(born)
    counts["blocks"] = int((changes.sizes > 0).sum())
    counts["dimensions"] = int(changes.sizes.sum())
    return changes, counts


def _borrow(changes: Changes, move: int, target: int, source: int, rows: Float[np.ndarray, "rows b"]) -> None:
    changes.targets[move] = target
    changes.sources[move] = source
    changes.borrowed[move, : len(rows)] = rows
    changes.sizes[target] = len(rows)


def _merges(
    evidence: Evidence, sizes: np.ndarray, others: np.ndarray, cosines: np.ndarray, is_changed: np.ndarray
) -> Iterator[tuple[int, int, Float[np.ndarray, "rows 2b"]]]:
    """Yields the block that stays, the one that is freed, and the union of their spans in terms of the rows of both."""
    share_inside = (cosines**2).sum((1, 2)) / np.maximum(sizes, 1)
    for block in np.argsort(-share_inside, kind="stable")[: np.count_nonzero(share_inside > _MERGE_FROM)]:
        pair = [block, others[block]]
        if is_changed[pair].any() or block == others[block]:
            continue
        across = cosines[block].astype(np.float64)
        if max(sorted(pair), key=lambda each: evidence.uses[each]) != block:  # the busier stays, or the lower id
            pair.reverse()
            across = across.T
        first, second = (np.diag(np.arange(len(across)) < sizes[each]) for each in pair)
        yield pair[0], pair[1], _union(np.block([[first, across], [across.T, second]]))


def _union(gram: Float[np.ndarray, "2b 2b"]) -> Float[np.ndarray, "rows 2b"]:
    """Returns orthonormal rows for the span of two blocks, in terms of their own rows, whose cosines are `gram`."""
    squares, axes = np.linalg.eigh(gram)
    count = min(len(gram) // 2, int((squares > _DISTINCT_FROM).sum()))
    rows = (axes[:, -count:] / np.sqrt(squares[-count:])).T
    # Every direction that only the larger block has gets an eigenvalue of exactly 1, so their basis is arbitrary.
    # Weights that fall from row to row give one that follows the order of the old rows.
    weights = np.diag(np.arange(len(gram), 0, -1))
    return _principal_rows(rows, gram @ weights @ gram)


def _principal_rows(rows: Float[np.ndarray, "n m"], energy: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "n m"]:
    """Turns the rows within their span onto the principal axes of `energy`, strongest first."""
    _, axes = np.linalg.eigh(rows @ energy @ rows.T)
    return _with_fixed_signs(axes.T[::-1] @ rows)


def _with_fixed_signs(rows: Float[np.ndarray, "... n m"]) -> Float[np.ndarray, "... n m"]:
    """Makes each row's largest entry positive. Earlier entries count a little more, so that equal ones never tie."""
    largest = (np.abs(rows) * np.linspace(1.1, 1, rows.shape[-1])).argmax(-1, keepdims=True)
    return rows * np.sign(np.take_along_axis(rows, largest, -1))


def _splits(evidence: Evidence, sizes: np.ndarray, is_changed: np.ndarray) -> list[_Split]:
    """Returns the blocks whose codes each lie in one of two subspaces, clearest first."""
    splits = []
    for size in range(2, evidence.spread.shape[1] + 1):
        blocks = np.flatnonzero((sizes == size) & ~is_changed & (evidence.uses >= _FEWEST_USES_TO_SPLIT))
        for block, clarity, separator in zip(blocks, *_best_separators(evidence, blocks, size), strict=True):
            if clarity > _SPLIT_FROM:
                splits.append(_Split(clarity, int(block), *_two_parts(separator, size, evidence.spread[block])))
    return sorted(splits, key=lambda split: (-split.clarity, split.block))


def _best_separators(
    evidence: Evidence, blocks: Int[np.ndarray, " n"], size: int
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n b b"]]:
    """Returns for each block how clearly its codes fall into two subspaces, and a matrix with those eigenspaces.

    For a symmetric A, (z.Az)^2 / |z|^2 reaches |Az|^2 only where z is an eigenvector. The identity always does that.
    If a second A nearly does, over all the codes, its eigenspaces are the parts. A quiet tilt is never such a part.
    """
    largest = evidence.spread.shape[1]
    rows, columns = np.triu_indices(size)
    basis = np.zeros((len(rows), largest, largest))  # of the symmetric matrices
    basis[range(len(rows)), rows, columns] = 1
    basis[range(len(rows)), columns, rows] = 1
    folded = (basis * (2 - np.eye(largest)))[:, *np.triu_indices(largest)]
    reached = folded @ evidence.pairs[blocks] @ folded.T
    whole = np.einsum("pij,njk,qki->npq", basis, evidence.spread[blocks], basis, optimize=True)
    ridge = 1e-6 * np.einsum("npp->n", whole)[:, None, None] + 1e-30
    whiten = np.linalg.inv(np.linalg.cholesky(whole + ridge * np.eye(len(rows))))
    ratios, vectors = np.linalg.eigh(whiten @ reached @ whiten.mT)
    return ratios[:, -2], np.einsum("nq,nqp,pij->nij", vectors[..., -2], whiten, basis, optimize=True)


def _two_parts(separator: Float[np.ndarray, "b b"], size: int, spread: Float[np.ndarray, "b b"]) -> list[np.ndarray]:
    """Returns the rows on each side of the widest gap in the separator's eigenvalues, the louder part first."""
    levels, axes = np.linalg.eigh(separator[:size, :size])
    rows = np.pad(axes.T, ((0, 0), (0, len(separator) - size)))
    parts = [_principal_rows(part, spread) for part in np.split(rows, [np.diff(levels).argmax() + 1])]
    return sorted(parts, key=lambda part: -np.trace(part @ spread @ part.T))


def _auction(
    changes: Changes, evidence: Evidence, blocks: Int[np.ndarray, " n"], budget: int, may_grow: bool
) -> dict[str, int]:
    """Gives `budget` dimensions to the highest bids, and counts the blocks that change size.

    Each principal direction of a block, and its candidate row, bids the error that it saves less the price of using it.
    """
    sizes = changes.sizes[blocks]
    largest = changes.own.shape[1]
    worth = evidence.worth[blocks].astype(np.float64)
    is_unused = np.arange(largest) >= sizes[:, None]
    penalty = 1 + 2 * np.abs(worth).sum((1, 2), keepdims=True)  # it sorts the unused rows last
    savings, axes = np.linalg.eigh(worth - penalty * np.eye(largest) * is_unused[:, None])
    of_rows = np.where(is_unused, 0, savings[:, ::-1])
    of_candidates = np.where(may_grow & (sizes < largest), _CANDIDATE_DISCOUNT * evidence.candidate_worth[blocks], 0)
    bids = np.column_stack([of_rows, of_candidates]) - _PRICE * evidence.noise[blocks, None]

    winners = max(0, min(budget, np.count_nonzero(bids > 0)))
    wins = np.zeros(bids.shape, bool)
    wins.flat[np.argsort(-bids, axis=None, kind="stable")[:winners]] = True
    kept = wins[:, :largest].sum(1)
    grows = wins[:, largest] & (kept > 0)
    changes.own[blocks] = _with_fixed_signs(axes.mT[:, ::-1]) * wins[:, :largest, None]
    changes.candidate[blocks[grows], kept[grows]] = 1
    changes.sizes[blocks] = kept + grows
    return {
        "grown": int(grows.sum()),
        "shrunk": int(((kept < sizes) & (kept > 0)).sum()),
        "freed": int((kept == 0).sum()),
    }
