"""Whether a few directions lie along a line, round a ring or in clusters, more than random ones do."""

import functools

import numpy as np
from jaxtyping import Float

SHAPES = ("ring", "line", "clusters")
_DRAWS, _TAIL = 2000, 0.02
_CAUTION = 1.25  # lengthens the tail, since the draws are bunched only roughly as the directions are
_EVEN_ENOUGH = 0.35  # places drawn at random give about 0.5, and c clusters of m points give c / m


def shape_scores(points: Float[np.ndarray, "... m b"]) -> Float[np.ndarray, "... 3"]:
    """For each of `SHAPES`, from 0 to 1."""
    scores, spreads, _ = np.linalg.svd(points - points.mean(-2, keepdims=True), full_matrices=False)
    shares = spreads**2 / np.maximum((spreads**2).sum(-1, keepdims=True), 1e-30)
    radii = np.hypot(scores[..., 0], scores[..., 1])
    angles = np.sort(np.arctan2(scores[..., 1], scores[..., 0]))
    turns = np.diff(angles, append=angles[..., :1] + 2 * np.pi)
    is_round = np.minimum(1, 2 * spreads[..., 1] / np.maximum(spreads[..., 0], 1e-30))
    ring = shares[..., :2].sum(-1) * (1 - radii.std(-1) / radii.mean(-1)).clip(0) * _filled(turns) * is_round
    line = shares[..., 0] * _filled(np.diff(np.sort(scores[..., 0])))
    distances = np.sort(np.linalg.norm(points[..., None, :] - points[..., None, :, :], axis=-1))
    far = np.quantile(distances.reshape(*distances.shape[:-2], -1), 0.7, axis=-1)
    return np.stack([ring, line, (1 - np.median(distances[..., 2], -1) / np.maximum(far, 1e-30)).clip(0)], axis=-1)


def shape_p_values(directions: Float[np.ndarray, "m b"]) -> Float[np.ndarray, " 3"]:
    """Against as many random directions, bunched as tightly. Beyond the draws, the tail is taken as exponential."""
    (count, size), length = directions.shape, np.linalg.norm(directions.mean(0))
    offset = length * np.sqrt((size - 1) / max(1 - length**2, 1e-2))
    nulls = _null(count, size, round(2 * np.log2(1 + offset)))
    scores, edge = shape_scores(directions), nulls[-round(_TAIL * _DRAWS)]
    excess = _CAUTION * np.maximum(nulls[-round(_TAIL * _DRAWS) :].mean(0) - edge, 1e-6)
    beyond = _TAIL * np.exp(-np.clip((scores - edge) / excess, 0, 600))
    return np.where(scores > edge, beyond, (nulls >= scores).mean(0))


@functools.cache
def _null(count: int, size: int, bunching: int) -> Float[np.ndarray, "draws 3"]:
    points = np.random.default_rng(0).standard_normal((_DRAWS, count, size), np.float32)
    points[..., 0] += 2 ** (bunching / 2) - 1
    return np.sort(shape_scores(points / np.linalg.norm(points, axis=-1, keepdims=True)), axis=0)


def _filled(gaps: Float[np.ndarray, "... gaps"]) -> Float[np.ndarray, "..."]:
    """Below 1 where a few gaps take most of the length."""
    evenness = gaps.sum(-1) ** 2 / np.maximum(gaps.shape[-1] * (gaps**2).sum(-1), 1e-30)
    return np.minimum(1, evenness / _EVEN_ENOUGH)
