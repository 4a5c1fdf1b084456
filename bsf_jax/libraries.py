"""The little that differs between NumPy, JAX and PyTorch, so that one statement of a rule serves all three."""

import sys
from typing import Any

_GROUPS_PER_SLOT = 4


def library_of(array: Any) -> Any:
    """Returns the module whose functions take this array: `numpy`, `jax.numpy` or `torch`."""
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else sys.modules["torch"]


def lengths(vectors: Any) -> Any:
    """Returns the Euclidean norms along the last axis."""
    xp = library_of(vectors)
    if xp.__name__ == "numpy":  # its own `norm` is several times slower along a short axis
        return xp.sqrt(xp.einsum("...b,...b->...", vectors, vectors))
    return xp.linalg.norm(vectors, axis=-1)


def top_k(scores: Any, k: int, above: float | None = None) -> Any:
    """Returns the columns [N, k] of each row's k highest scores, best first, for NumPy or PyTorch.

    A score that is not above `above` gets the column -1. In NumPy, ties go to the lower column.
    """
    xp = library_of(scores)
    if xp.__name__ == "torch":
        best = scores.topk(k)
        # A NaN stays, so that it shows in the result.
        return best.indices if above is None else xp.where(best.values <= above, -1, best.indices)

    # The k-th highest of some groups' maxima is a bound that at least k scores reach. Only those are sorted.
    width = scores.shape[1]
    maxima = xp.maximum.reduceat(scores, range(0, width, max(1, width // (_GROUPS_PER_SLOT * k))), axis=1)
    bound = xp.partition(maxima, -k, axis=1)[:, -k, None]
    is_candidate = scores >= bound
    if above is not None:
        is_candidate &= scores > above
    rows, columns = xp.divmod(xp.flatnonzero(is_candidate), width)
    columns = columns[xp.lexsort((-scores[rows, columns], rows))]
    ranks = xp.arange(len(rows)) - xp.searchsorted(rows, rows)
    is_chosen = ranks < k
    chosen = xp.full((len(scores), k), -1, xp.int32)
    chosen[rows[is_chosen], ranks[is_chosen]] = columns[is_chosen]
    return chosen
