"""The scores of a probe, and confidence intervals from a bootstrap over groups of tokens."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

_DRAWS = 500
_SCORE_BINS = 512


def auroc(scores: Float[np.ndarray, " N"], y: Bool[np.ndarray, " N"]) -> float:
    """Returns the chance that a random positive scores above a random negative. A tie counts as a half.

    >>> auroc(np.array([0.1, 0.4, 0.3, 0.8]), np.array([False, False, True, True]))
    0.75
    """
    mean_positive_rank = scipy.stats.rankdata(scores)[y].mean()
    lowest_possible = (y.sum() + 1) / 2
    return float((mean_positive_rank - lowest_possible) / (~y).sum())


def r_squared(predictions: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"]) -> float:
    """Returns the share of the variance of `y` that the predictions explain. It is negative if the mean does better.

    >>> r_squared(np.array([1.0, 2.0, 4.0]), np.array([1.0, 2.0, 3.0]))
    0.5
    """
    return float(1 - np.square(predictions - y).sum() / np.square(y - y.mean()).sum())


def spearman(predictions: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"]) -> float | None:
    """Returns the rank correlation, or None if either side is constant."""
    if len(y) < 2 or not np.ptp(predictions) or not np.ptp(y):
        return None
    return float(scipy.stats.spearmanr(predictions, y).statistic)


class Bootstrap:
    """Draws whole groups with replacement, since the tokens of one document are not independent.

    Every probe is judged on the same draws.
    """

    def __init__(self, groups: Int[np.ndarray, " N"], seed: int = 0):
        names, self._groups = np.unique(groups, return_inverse=True)
        count = len(names)
        times_drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), _DRAWS)
        self.times_drawn = times_drawn.astype(np.float32)  # [draws, groups]

    def aurocs(self, scores: Float[np.ndarray, " N"], y: Bool[np.ndarray, " N"]) -> Float[np.ndarray, " draws"]:
        """Returns each draw's AUROC, or NaN if it has one class only.

        Scores are put in bins by rank, so the cost of a draw does not grow with the number of tokens.
        """
        bins = (scipy.stats.rankdata(scores) * _SCORE_BINS / (len(scores) + 1)).astype(int)
        positives = self._histograms(bins, y)
        negatives = self._histograms(bins, ~y)
        negatives_below = negatives.cumsum(1) - negatives / 2  # a tie counts as a half
        pairs = positives.sum(1) * negatives.sum(1)
        return (positives * negatives_below).sum(1) / np.where(pairs > 0, pairs, np.nan)

    def r_squareds(
        self, predictions: Float[np.ndarray, " N"], y: Float[np.ndarray, " N"]
    ) -> Float[np.ndarray, " draws"]:
        """Returns each draw's R^2, or NaN if its labels do not vary."""
        centred = y - y.mean()
        squares = self._sums(centred**2)
        variation = squares - self._sums(centred) ** 2 / self._sums(np.ones(len(y)))
        return 1 - self._sums((predictions - y) ** 2) / np.where(variation > 1e-9 * squares, variation, np.nan)

    def _sums(self, values: Float[np.ndarray, " N"]) -> Float[np.ndarray, " draws"]:
        return self.times_drawn @ np.bincount(self._groups, values)

    def _histograms(
        self, bins: Int[np.ndarray, " N"], is_counted: Bool[np.ndarray, " N"]
    ) -> Float[np.ndarray, "draws bins"]:
        places = (self._groups[is_counted], bins[is_counted])
        shape = (self.times_drawn.shape[1], _SCORE_BINS)
        return self.times_drawn @ scipy.sparse.csr_array((np.ones(is_counted.sum()), places), shape)


def interval(draws: Float[np.ndarray, " draws"]) -> list[float]:
    """Returns the two ends of the middle 95% of a bootstrap's draws."""
    return np.nanquantile(draws, [0.025, 0.975]).tolist()
