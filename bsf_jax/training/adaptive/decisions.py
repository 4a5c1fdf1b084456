"""Decides what a review changes. It sees only small arrays, in NumPy.

Training depends on a block's rows, and not only on their span: the first row leads selection while blocks grow, and the
retraction treats the rows in order. So no order, sign or basis is left to the eigensolver and its rounding.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.training.adaptive.evidence import Evidence

_PRICE = 3.0  # of a dimension, each time that it is used, in units of the error's variance in one dimension
_CANDIDATE_DISCOUNT = 0.5  # a candidate row bids the most that it could save, and a real row bids what it does save
_SPLIT_FROM = 0.8  # the test gives 1 if every code lies wholly in one of two subspaces, and 0.5 for a circle
_FEWEST_USES_TO_SPLIT = 100


class Changes(NamedTuple):
    """What a review does. Blocks that split are first copied. Then each mixes its rows, and may add its candidate."""

    sources: Int[np.ndarray, " splits"]  # the blocks that are copied
    targets: Int[np.ndarray, " splits"]  # the free blocks that get those copies; G where there is no split
    mixing: Float[np.ndarray, "G b b+1"]  # each new row, in terms of the block's rows and then its candidate row


class _Split(NamedTuple):
    clarity: float
    block: int
    stays: Float[np.ndarray, "rows b"]
    leaves: Float[np.ndarray, "rows b"]


def blank_changes(num_blocks: int, largest_size: int) -> Changes:
    """Returns arrays of the right shapes, to be filled in. The room for splits is fixed, so nothing recompiles."""
    most_splits = 8 + num_blocks // 32
    return Changes(
        sources=np.zeros(most_splits, np.int32),
        targets=np.full(most_splits, num_blocks, np.int32),
        mixing=np.zeros((num_blocks, largest_size, largest_size + 1), np.float32),
    )


def decide(
    evidence: Evidence, sizes: Int[np.ndarray, " G"], budget: int, may_grow: bool
) -> tuple[Changes, dict[str, int]]:
    """Splits blocks, and then gives the other dimensions to the rows that save the most error. Also counts changes."""
    changes = blank_changes(*evidence.spread.shape[:2])
    free_blocks = np.flatnonzero(sizes == 0)[: len(changes.targets)]
    splits = _splits(evidence, sizes)[: len(free_blocks)]
    is_split = np.zeros(len(sizes), bool)
    for place, split in enumerate(splits):
        changes.sources[place] = split.block
        changes.targets[place] = free_blocks[place]
        changes.mixing[split.block, : len(split.stays), :-1] = split.stays
        changes.mixing[free_blocks[place], : len(split.leaves), :-1] = split.leaves
        is_split[split.block] = True

    bidders = np.flatnonzero(~is_split & (sizes > 0))
    changes.mixing[bidders] = _auction(evidence, bidders, sizes[bidders], budget - sizes[is_split].sum(), may_grow)
    if not changes.mixing.any():  # no row earns its price, as in pure noise: keep them all, and not none
        for block, size in enumerate(sizes):
            changes.mixing[block, :size, :size] = np.eye(size)

    new_sizes = changes.mixing.any(-1).sum(1)
    before = sizes[bidders]
    after = new_sizes[bidders]
    return changes, {
        "split": len(splits),
        "grown": int((after > before).sum()),
        "shrunk": int(((after < before) & (after > 0)).sum()),
        "freed": int((after == 0).sum()),
        "blocks": int((new_sizes > 0).sum()),
        "dimensions": int(new_sizes.sum()),
    }


def _principal_rows(rows: Float[np.ndarray, "n m"], energy: Float[np.ndarray, "m m"]) -> Float[np.ndarray, "n m"]:
    """Turns the rows within their span onto the principal axes of `energy`, strongest first."""
    _, axes = np.linalg.eigh(rows @ energy @ rows.T)
    return _with_fixed_signs(axes.T[::-1] @ rows)


def _with_fixed_signs(rows: Float[np.ndarray, "... n m"]) -> Float[np.ndarray, "... n m"]:
    """Makes each row's largest entry positive. Earlier entries count a little more, so that equal ones never tie."""
    largest = (np.abs(rows) * np.linspace(1.1, 1, rows.shape[-1])).argmax(-1, keepdims=True)
    return rows * np.sign(np.take_along_axis(rows, largest, -1))


def _splits(evidence: Evidence, sizes: Int[np.ndarray, " G"]) -> list[_Split]:
    """Returns the blocks whose codes each lie in one of two subspaces, clearest first."""
    splits = []
    for size in range(2, evidence.spread.shape[1] + 1):
        blocks = np.flatnonzero((sizes == size) & (evidence.uses >= _FEWEST_USES_TO_SPLIT))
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
    evidence: Evidence, blocks: Int[np.ndarray, " n"], sizes: Int[np.ndarray, " n"], budget: int, may_grow: bool
) -> Float[np.ndarray, "n b b+1"]:
    """Gives `budget` dimensions to the highest bids, and returns these blocks' part of `Changes.mixing`.

    Each principal direction of a block, and its candidate row, bids the error that it saves less the price of using it.
    """
    worth = evidence.worth[blocks].astype(np.float64)
    largest = worth.shape[1]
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
    mixing = np.zeros((len(blocks), largest, largest + 1))
    mixing[..., :largest] = _with_fixed_signs(axes.mT[:, ::-1]) * wins[:, :largest, None]
    mixing[grows, kept[grows], largest] = 1
    return mixing
