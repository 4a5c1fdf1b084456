"""AUROC, with an interval from a bootstrap over groups of tokens."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

_DRAWS, _BINS = 500, 512


def auroc(scores: Float[np.ndarray, " N"], y: Bool[np.ndarray, " N"]) -> float:
    return float((scipy.stats.rankdata(scores)[y].mean() - (y.sum() + 1) / 2) / (~y).sum())


class Bootstrap:
    """Every probe is judged on the same draws. Scores are binned, so a draw costs nothing for each token."""

    def __init__(self, y: Bool[np.ndarray, " N"], groups: Int[np.ndarray, " N"], seed: int = 0):
        self._y, self._groups = y, np.unique(groups, return_inverse=True)[1]
        count = self._groups.max() + 1
        self._weights = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), _DRAWS).astype("f")

    def interval(self, scores: Float[np.ndarray, " N"]) -> list[float]:
        """That holds 95% of the draws."""
        bins = (scipy.stats.rankdata(scores) * _BINS / (len(scores) + 1)).astype(int)
        positives, negatives = (
            self._weights
            @ scipy.sparse.csr_array(
                (np.ones(side.sum()), (self._groups[side], bins[side])), (self._weights.shape[1], _BINS)
            )
            for side in (self._y, ~self._y)
        )
        wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
        pairs = positives.sum(1) * negatives.sum(1)
        return np.quantile(wins[pairs > 0] / pairs[pairs > 0], [0.025, 0.975]).tolist()
