"""New manifolds: blocks whose main words lie on a ring, on a line or in clusters, with no family of words given."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.blocks.axes import unit_length
from bsf_jax.analysis.descriptions.judge import Judge, yes_or_no
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.manifolds.search import principal_axes
from bsf_jax.analysis.manifolds.shapes import SHAPES, THINNEST_CLOUD, shape_p_values

_WORD_COUNTS = (24, 20, 16, 12, 10)  # only these counts are used, so that few nulls are drawn
_FEWEST_USES = 4  # of a word, for its mean to count
_LEAST_SIGNAL = 4  # the variance between words, over what sampling alone would give


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A block whose main words have a shape."""

    blocks: list[int]  # one, or an SAE's latent and its nearest neighbours
    shape: str  # one of `SHAPES`
    p_value: float  # adjusted for every block and shape that was tried
    document_share: float  # the share of its words' energy that comes from the one document with most
    labels: list[str]  # the words, in their order along the shape
    points: Float[np.ndarray, "m 2"]
    is_family: bool | None = None  # a language model's opinion of whether the words belong together

    @property
    def score(self) -> float:
        """The evidence for the shape, -log10 p, less the share of it that rests on one document."""
        return float(-np.log10(max(self.p_value, 1e-300)) * (1 - self.document_share))

    def summary(self) -> dict[str, object]:
        """Returns its fields and its score as plain values, for JSON."""
        return vars(self) | {"score": self.score, "points": self.points.tolist()}


class _WordMap(NamedTuple):
    """Where a block puts its main words."""

    blocks: list[int]
    words: Int[np.ndarray, " m"]
    points: Float[np.ndarray, "m b"]  # each word's mean direction, on a flat map of the block's directions
    thinnest: float  # the width over the length of the scatter of single codes about their word's mean
    document_share: float


class Discovery(NamedTuple):
    """What a search for shapes found, and how many blocks it could test."""

    candidates: list[Candidate]
    tested: int  # the others have too few frequent words, or words that differ only by noise


def discover_manifolds(encoded: EncodedCorpus, latents: int = 4, level: float = 0.01) -> list[Candidate]:
    """Finds the blocks whose main words lie on a ring, on a line or in clusters.

    Args:
        encoded: The codes to search.
        latents: For an SAE, how many latents to take together: each one, and its nearest neighbours.
        level: The false discovery rate, if words that have no shape form a Gaussian cloud.

    Returns:
        The rings and lines, best first, and then the clusters.

    >>> from bsf_jax.analysis import toy_codes
    >>> [(found.blocks, found.shape) for found in discover_manifolds(toy_codes())]
    [([0], 'ring')]
    """
    return search_for_shapes(encoded, latents, level).candidates


def search_for_shapes(encoded: EncodedCorpus, latents: int = 4, level: float = 0.01) -> Discovery:
    """Does `discover_manifolds`, and counts the blocks that were tested."""
    groups = np.arange(encoded.num_blocks)[:, None]
    if encoded.dictionary.frames.shape[1] == 1:
        groups = np.concatenate([groups, encoded.neighbours(latents - 1, groups[:, 0]).blocks], axis=1)
    word_maps = []
    p_values = []
    for group in tqdm(groups, desc="Looking for shapes", unit="block", delay=5, leave=False):
        if word_map := _map_words(encoded, group.tolist()):
            word_maps.append(word_map)
            p_values.append(shape_p_values(word_map.points, min(word_map.thinnest, THINNEST_CLOUD)))
    if not word_maps:
        return Discovery([], tested=0)

    # Each shape is adjusted by itself, so that a crowd of clusters makes it no easier to pass as a ring.
    adjusted = len(SHAPES) * scipy.stats.false_discovery_control(p_values, axis=0)
    candidates = [
        _candidate(word_map, its_p_values, level, encoded.words.pieces)
        for word_map, its_p_values in zip(word_maps, adjusted, strict=True)
        if its_p_values.min() < level
    ]
    candidates.sort(key=lambda candidate: (candidate.shape == "clusters", -candidate.score))
    return Discovery(candidates, tested=len(word_maps))


def judge_families(candidates: Sequence[Candidate], judge: Judge) -> list[Candidate]:
    """Returns the candidates with `is_family` set: a language model's opinion of whether their words belong together.

    Args:
        candidates: What `discover_manifolds` found.
        judge: The model to ask. It is sent the words.
    """
    question = "Do most of these words belong to one family of meaning? Answer yes or no.\n\nWords: "
    answers = judge.ask([question + ", ".join(map(repr, each.labels)) for each in candidates], 4, "Judging")
    return [
        dataclasses.replace(each, is_family=yes_or_no(answer)) for each, answer in zip(candidates, answers, strict=True)
    ]


def _candidate(word_map: _WordMap, p_values: Float[np.ndarray, " 3"], level: float, words: Sequence[str]) -> Candidate:
    # A ring or a line may pass for clusters too, so clusters come last.
    shape = next(place for place, p_value in enumerate(p_values) if p_value < level)
    points = word_map.points
    plane = (points - points.mean(0)) @ principal_axes(points)[:2].T
    order = np.argsort(np.arctan2(*plane.T) if SHAPES[shape] == "ring" else plane[:, 0])
    labels = [words[word] for word in word_map.words[order]]
    p_value = float(p_values[shape])
    return Candidate(word_map.blocks, SHAPES[shape], p_value, word_map.document_share, labels, plane[order])


def _map_words(encoded: EncodedCorpus, group: list[int]) -> _WordMap | None:
    """Places the words that bring a block most energy. Returns None if they are too few, or differ only by noise."""
    sizes = encoded.dictionary.sizes
    firing = encoded.firing(group[0])
    energies = firing.norms**2
    words, word_of_use, counts = np.unique(encoded.words.ids[firing.rows], return_inverse=True, return_counts=True)
    word_energies = np.bincount(word_of_use, energies, len(words)) * (counts >= _FEWEST_USES)
    count = next((count for count in _WORD_COUNTS if count <= np.count_nonzero(word_energies)), 0)
    if not count or sizes[group].sum() < 2:
        return None
    chosen = np.argsort(-word_energies, kind="stable")[:count]

    is_used = np.isin(word_of_use, chosen) & (energies > 0)
    rows = firing.rows[is_used]
    own_codes = firing.coordinates[is_used, : sizes[group[0]]]
    codes = np.hstack([own_codes, *(encoded.firing(other).at(rows) for other in group[1:])])
    is_word = (chosen[:, None] == word_of_use[is_used]).astype(np.float32)
    averaging = is_word / is_word.sum(1, keepdims=True)
    directions = unit_length(codes)
    places = _flatten(directions, pole=unit_length((averaging @ directions).mean(0)))
    means = averaging @ places

    deviations = places - is_word.T @ means
    scatter = deviations.T @ deviations / (len(rows) - count)
    if means.var(0).sum() <= max(_LEAST_SIGNAL * np.trace(scatter) * (1 / counts[chosen]).mean(), 1e-8):
        return None
    long_axis = principal_axes(means)[0]
    along = max(long_axis @ scatter @ long_axis, 1e-12)
    thinnest = np.sqrt(max(np.trace(scatter) - along, 0) / along)
    by_document = np.bincount(encoded.codes.document_ids[rows], energies[is_used])
    return _WordMap(group, words[chosen], means, float(thinnest), float(by_document.max() / by_document.sum()))


def _flatten(directions: Float[np.ndarray, "n b"], pole: Float[np.ndarray, " b"]) -> Float[np.ndarray, "n b"]:
    """Maps unit vectors to the plane that touches the sphere at `pole`, keeping their angles from the pole.

    Otherwise the sphere's own curve would bend every long cloud of directions into a line.
    """
    cosines = (directions @ pole).clip(-1, 1)[:, None]
    return np.arccos(cosines) * unit_length(directions - cosines * pole)
