"""What a review changes. It sees only small arrays, in NumPy.

Training depends on a block's rows, and not only on their span: the first row leads selection while blocks grow, and the
retraction treats the rows in order. So no order, sign or basis is left to the eigensolver and its rounding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bsf_jax.training.adaptive.evidence import Evidence

_PRICE = 2.0  # of a dimension, each time that it is used, in units of the residual's variance in one dimension
_SCOUT_DISCOUNT = 0.5  # a scout bids the most that it could save, and a row bids what it does
_MERGE_FROM = 0.7  # the share of a block that lies inside another
_DISTINCT_FROM = 0.3  # 1 - cosine, at which two merged directions stay two
_SPLIT_FROM = 0.8  # 1 if every code lies wholly in one of two subspaces, and 0.5 for a circle
_FEWEST_USES_TO_SPLIT = 100


class Plan(NamedTuple):
    """A block's new rows mix its own, its scout and, for a few, the rows of one other block."""

    own: Float[np.ndarray, "G b b"]
    scout: Float[np.ndarray, "G b 1"]
    targets: Int[np.ndarray, " moves"]  # G where a move is not used
    sources: Int[np.ndarray, " moves"]
    borrowed: Float[np.ndarray, "moves b b"]
    is_born: Bool[np.ndarray, " G"]
    sizes: Int[np.ndarray, " G"]


def blank_plan(sizes: Int[np.ndarray, " G"], size: int) -> Plan:
    num_blocks = len(sizes)
    moves = min(num_blocks, 8 + num_blocks // 32)
    return Plan(
        *(np.zeros((num_blocks, size, size), np.float32), np.zeros((num_blocks, size, 1), np.float32)),
        *(np.full(moves, num_blocks, np.int32), np.zeros(moves, np.int32), np.zeros((moves, size, size), np.float32)),
        *(np.zeros(num_blocks, bool), sizes.astype(np.int32)),
    )


def decide(
    evidence: Evidence,
    sizes: Int[np.ndarray, " G"],
    others: Int[np.ndarray, " G"],
    cosines: Float[np.ndarray, "G b b"],
    budget: int,
    may_grow: bool,
    may_add: bool,
) -> tuple[Plan, dict[str, int]]:
    """Merges, then splits, then sells the dimensions to the highest bidders. Also returns how many of each."""
    plan, is_busy = blank_plan(sizes, cosines.shape[1]), np.zeros(len(sizes), bool)
    places, counts = iter(range(len(plan.targets))), {"merged": 0, "split": 0}
    for (kept, freed, rows), place in zip(_merges(evidence, sizes, others, cosines, is_busy), places, strict=False):
        is_busy[[kept, freed]], plan.sizes[[kept, freed]] = True, (len(rows), 0)
        plan.own[kept, : len(rows)], plan.borrowed[place, : len(rows)] = np.split(rows, 2, axis=1)
        plan.targets[place], plan.sources[place], counts["merged"] = kept, freed, counts["merged"] + 1
    free = np.flatnonzero(sizes == 0).tolist()
    for (block, stays, leaves), new, place in zip(_splits(evidence, sizes, is_busy), free, places, strict=False):
        is_busy[[block, new]], plan.sizes[[block, new]] = True, (len(stays), len(leaves))
        plan.own[block, : len(stays)], plan.borrowed[place, : len(leaves)] = stays, leaves
        plan.targets[place], plan.sources[place], counts["split"] = new, block, counts["split"] + 1
    counts |= _trade(
        plan, evidence, np.flatnonzero(~is_busy & (sizes > 0)), budget - plan.sizes[is_busy].sum(), may_grow
    )
    born = np.flatnonzero(~is_busy & (plan.sizes == 0))[: max(0, budget - plan.sizes.sum()) * may_add]
    plan.is_born[born], plan.sizes[born] = True, 1
    return plan, counts | {
        "born": len(born),
        "blocks": int((plan.sizes > 0).sum()),
        "dimensions": int(plan.sizes.sum()),
    }


def _merges(
    evidence: Evidence, sizes: np.ndarray, others: np.ndarray, cosines: np.ndarray, is_busy: np.ndarray
) -> Iterator[tuple[int, int, Float[np.ndarray, "rows 2b"]]]:
    """The block that stays, the one that is freed, and the union of their spans in terms of the rows of both."""
    inside, size = (cosines**2).sum((1, 2)) / np.maximum(sizes, 1), cosines.shape[1]
    for block in np.argsort(-inside, kind="stable")[: np.count_nonzero(inside > _MERGE_FROM)]:
        pair, across = [block, others[block]], cosines[block].astype(np.float64)
        if is_busy[pair].any() or block == others[block]:
            continue
        if max(sorted(pair), key=lambda each: evidence.uses[each]) != block:  # the busier stays, or the lower id
            pair, across = pair[::-1], across.T
        own = [np.diag(np.arange(size) < sizes[each]) for each in pair]
        yield pair[0], pair[1], _union(np.block([[own[0], across], [across.T, own[1]]]))


def _union(gram: Float[np.ndarray, "2b 2b"]) -> Float[np.ndarray, "rows 2b"]:
    """Orthonormal rows for the span of two blocks, in terms of their own rows, whose cosines are `gram`."""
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


def _splits(evidence: Evidence, sizes: np.ndarray, is_busy: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Blocks whose codes each lie in one of two subspaces, with those subspaces.

    For a symmetric A, (z.Az)^2 / |z|^2 reaches |Az|^2 only where z is an eigenvector. The identity always does that.
    If a second A nearly does, over all the codes, its eigenspaces are the parts. A quiet tilt is never such a part.
    """
    largest, found = evidence.spread.shape[1], list[Any]()
    for size in range(2, largest + 1):
        blocks = np.flatnonzero((sizes == size) & ~is_busy & (evidence.uses >= _FEWEST_USES_TO_SPLIT))
        rows, columns = np.triu_indices(size)
        basis = np.zeros((len(rows), largest, largest))
        basis[range(len(rows)), rows, columns] = basis[range(len(rows)), columns, rows] = 1
        folded = (basis * (2 - np.eye(largest)))[:, *np.triu_indices(largest)]
        reached = folded @ evidence.pairs[blocks] @ folded.T
        whole = np.einsum("pij,njk,qki->npq", basis, evidence.spread[blocks], basis, optimize=True)
        ridge = 1e-6 * np.einsum("npp->n", whole)[:, None, None] + 1e-30
        inverse = np.linalg.inv(np.linalg.cholesky(whole + ridge * np.eye(len(rows))))
        ratios, vectors = np.linalg.eigh(inverse @ reached @ inverse.mT)
        for i in np.flatnonzero(ratios[:, -2] > _SPLIT_FROM):
            levels, axes = np.linalg.eigh(np.einsum("p,pij->ij", vectors[i, :, -2] @ inverse[i], basis)[:size, :size])
            parts = np.split(np.pad(axes.T, ((0, 0), (0, largest - size))), [np.diff(levels).argmax() + 1])
            spread = evidence.spread[blocks[i]]
            parts = [_principal_rows(part, spread) for part in parts]
            parts.sort(key=lambda part: -np.trace(part @ spread @ part.T))
            found.append((-ratios[i, -2], int(blocks[i]), *parts))
    return ((block, stays, leaves) for _, block, stays, leaves in sorted(found, key=lambda each: each[:2]))


def _trade(
    plan: Plan, evidence: Evidence, blocks: Int[np.ndarray, " n"], budget: int, may_grow: bool
) -> dict[str, int]:
    """Each principal direction of a block, and its scout, bids the error that it saves less the price of using it."""
    sizes, size = plan.sizes[blocks], plan.own.shape[1]
    worth, is_unused = evidence.worth[blocks].astype(np.float64), np.arange(size) >= sizes[:, None]
    below_all = 1 + 2 * np.abs(worth).sum((1, 2), keepdims=True)
    savings, axes = np.linalg.eigh(worth - below_all * np.eye(size) * is_unused[:, None])
    scouts = np.where(may_grow & (sizes < size), _SCOUT_DISCOUNT * evidence.scout_worth[blocks], 0)
    bids = np.c_[np.where(is_unused, 0, savings[:, ::-1]), scouts] - _PRICE * evidence.noise[blocks, None]
    wins = np.zeros(bids.shape, bool)
    wins.flat[np.argsort(-bids, axis=None, kind="stable")[: max(0, min(budget, np.count_nonzero(bids > 0)))]] = True
    kept = wins[:, :size].sum(1)
    grows = wins[:, size] & (kept > 0)
    plan.own[blocks] = _with_fixed_signs(axes.mT[:, ::-1]) * wins[:, :size, None]
    plan.scout[blocks[grows], kept[grows]], plan.sizes[blocks] = 1, kept + grows
    return {
        "grown": int(grows.sum()),
        "shrunk": int(((kept < sizes) & (kept > 0)).sum()),
        "freed": int((kept == 0).sum()),
    }
