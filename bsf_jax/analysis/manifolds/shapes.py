"""Tests whether a few points lie round a ring, along a line or in clusters.

The null is a Gaussian cloud that is stretched as the points are, so being long or flat is not enough to pass. Given its
spreads along its principal axes, such a cloud is a random set of orthonormal columns times those spreads. The tests
therefore look at the points' whitened coordinates, and their nulls hardly depend on anything but the number of points.

A shape must also be there to see: p is 1 for a ring or line that is broken or thick, and for clusters that touch.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

SHAPES = ("ring", "line", "clusters")
THINNEST_CLOUD = 1 / 3  # a cloud's width over its length. What is clearly thinner is a line.
_LEAST_SHARE = 0.7  # of the points' variance, that must lie in a ring's plane or along a line
_WIDEST_GAP = 0.25  # as a share of the ring or the line
_LEAST_EVENNESS = 0.5  # equal links give 1, and c tight clumps of m points give c / m
_LEAST_SEPARATION = 2.5  # the narrowest gap between clusters, over the widest gap inside one
_SMALLEST_CLUSTER = 3
_DRAWS = 1000
_TAIL = 0.03  # past this share of the draws, the null's tail is taken to be exponential


class _Cloud(NamedTuple):
    """Centred points, as `whitened * spreads` along their principal axes."""

    whitened: Float[np.ndarray, "m axes"]
    spreads: Float[np.ndarray, " axes"]


def shape_p_values(points: Float[np.ndarray, "m n"], thinnest: float = THINNEST_CLOUD) -> Float[np.ndarray, " 3"]:
    """Returns a p-value for each of `SHAPES`.

    Args:
        points: Ten or more points.
        thinnest: The least width over length that the null allows a cloud, where a straight line is tested.

    >>> turns = np.arange(12) * np.pi / 6
    >>> SHAPES[shape_p_values(np.column_stack([2 * np.cos(turns), np.sin(turns)])).argmin()]
    'ring'
    """
    padded = np.pad(points - points.mean(0), ((0, 0), (0, 2)))  # so that there are always three axes
    whitened, spreads, _ = np.linalg.svd(padded.astype(np.float64), full_matrices=False)
    cloud = _Cloud(whitened, spreads / np.linalg.norm(spreads))
    return np.array([_ring_p_value(cloud), _line_p_value(cloud, thinnest), _clusters_p_value(cloud)])


def _ring_p_value(cloud: _Cloud) -> float:
    """A ring's points are all at one distance from its centre, where a cloud's are not."""
    plane = cloud.whitened[:, :2]
    angles = np.sort(np.arctan2(*(plane * cloud.spreads[:2]).T))
    is_flat = (cloud.spreads[:2] ** 2).sum() >= _LEAST_SHARE
    is_wide = cloud.spreads[1] >= THINNEST_CLOUD * cloud.spreads[0]
    is_closed = np.diff(angles, append=angles[0] + 2 * np.pi).max() <= _WIDEST_GAP * 2 * np.pi
    if not (is_flat and is_wide and is_closed and _is_unbroken(cloud)):
        return 1.0
    return _p_value(_hollowness(plane), _ring_null(len(plane)))


def _line_p_value(cloud: _Cloud, thinnest: float) -> float:
    """A line is either thinner than the null allows a cloud to be, or it bends, which no Gaussian cloud does."""
    along, across = cloud.whitened[:, :2].T
    count = len(along)
    parabola = along**2 - 1 / count - along * (along**3).sum()  # less its constant and straight parts
    bend = parabola * (parabola @ across) / max(parabola @ parabola, 1e-30)
    bend_share = min(bend @ bend, 1)  # of the variance across the line
    share_on_line = cloud.spreads[0] ** 2 + bend_share * cloud.spreads[1] ** 2
    if share_on_line < _LEAST_SHARE or not _is_unbroken(cloud):
        return 1.0
    width = np.linalg.norm(cloud.spreads[1:]) / cloud.spreads[0]
    p_thin = scipy.special.fdtr(count - 2, count - 1, (width / max(thinnest, 1e-30)) ** 2 * (count - 1) / (count - 2))
    p_bent = scipy.special.betaincc(0.5, (count - 3) / 2, bend_share)
    return min(1.0, 2 * min(p_thin, p_bent))  # there were two tests


def _is_unbroken(cloud: _Cloud) -> bool:
    """Returns whether the shortest tree that joins the points has even links. That of a few clumps has not."""
    links = scipy.cluster.hierarchy.linkage(cloud.whitened[:, :2] * cloud.spreads[:2], "single")[:, 2]
    shares = links / links.sum()
    evenness = 1 / (len(shares) * (shares**2).sum())
    return shares.max() <= _WIDEST_GAP and evenness >= _LEAST_EVENNESS


def _clusters_p_value(cloud: _Cloud) -> float:
    """Points in clusters have nearer neighbours than those of a cloud with the same three leading spreads."""
    if not _falls_apart(cloud.whitened * cloud.spreads):
        return 1.0
    spreads = cloud.spreads[:3]
    # Nulls are shared among similar clouds. Rounding to a thinner one, whose neighbours are nearer, is the safe side.
    halvings = np.ceil(2 * np.log2(spreads[0] / np.maximum(spreads, spreads[0] / 64))) / 2
    null = _clusters_null(len(cloud.whitened), tuple(halvings))
    return _p_value(_clumpiness(cloud.whitened[:, :3] * spreads), null)


def _falls_apart(points: Float[np.ndarray, "m n"]) -> bool:
    """Returns whether the points form two groups or more, with gaps between them far wider than any inside them."""
    merges = scipy.cluster.hierarchy.linkage(points, "single")  # a row for each link, shortest first
    lengths = merges[:, 2]
    for cut in np.flatnonzero(lengths[1:] >= _LEAST_SEPARATION * lengths[:-1]):
        groups = scipy.cluster.hierarchy.fcluster(merges, lengths[cut], "distance")
        if np.bincount(groups)[1:].min() >= _SMALLEST_CLUSTER:
            return True
    return False


def _hollowness(plane: Float[np.ndarray, "... m 2"]) -> Float[np.ndarray, "..."]:
    radii = np.linalg.norm(plane, axis=-1)
    return -np.log(np.maximum(radii.std(-1) / radii.mean(-1), 1e-6))


def _clumpiness(points: Float[np.ndarray, "... m 3"]) -> Float[np.ndarray, "..."]:
    """Returns the log of the ratio of a usual distance between points to a usual distance to the second nearest."""
    squares = (points**2).sum(-1)
    squared_distances = np.sort(squares[..., None] + squares[..., None, :] - 2 * points @ points.mT)
    near = np.median(squared_distances[..., 2], axis=-1)
    far = np.median(squared_distances[..., 3 * points.shape[-2] // 4], axis=-1)
    return np.log(np.maximum(far, 1e-12) / np.maximum(near, 1e-12)) / 2


@functools.cache
def _whitened_clouds(count: int) -> Float[np.ndarray, "draws count 3"]:
    points = np.random.default_rng(0).standard_normal((_DRAWS, count, 3))
    return np.linalg.qr(points - points.mean(1, keepdims=True))[0]


@functools.cache
def _ring_null(count: int) -> Float[np.ndarray, " draws"]:
    return np.sort(_hollowness(_whitened_clouds(count)[..., :2]))


@functools.cache
def _clusters_null(count: int, halvings: tuple[float, ...]) -> Float[np.ndarray, " draws"]:
    return np.sort(_clumpiness(_whitened_clouds(count) * 0.5 ** np.array(halvings)))


def _p_value(score: Float[np.ndarray, ""], sorted_null: Float[np.ndarray, " draws"]) -> float:
    tail = sorted_null[-round(_TAIL * _DRAWS) :]
    if score <= tail[0]:
        return float((sorted_null >= score).mean())
    return float(_TAIL * np.exp(-(score - tail[0]) / (tail.mean() - tail[0])))
