"""New manifolds: blocks whose frequent words have a shape, with no family given."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.judge import Judge, yes_or_no
from bsf_jax.analysis.manifolds import principal_axes
from bsf_jax.analysis.shapes import SHAPES, shape_p_values

_WORD_COUNTS = (24, 20, 16, 12, 10)  # few, so that few nulls are drawn
_FEWEST_USES = 4
_LEAST_SIGNAL = 4  # the spread between words, over what sampling alone would give


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    blocks: list[int]  # one, or an SAE's latent and its nearest neighbours
    shape: str
    p_value: float  # corrected for every block and shape that was tried
    document_share: float  # of its words' energy, in the one document that has most
    labels: list[str]  # in their order along the shape
    points: Float[np.ndarray, "m 2"]
    is_family: bool | None = None  # a language model's opinion

    @property
    def score(self) -> float:
        return float(-np.log10(self.p_value) * (1 - self.document_share))

    def summary(self) -> dict[str, object]:
        return vars(self) | {"score": self.score, "points": self.points.tolist()}


def discover_manifolds(encoded: EncodedCorpus, latents: int = 4, level: float = 0.01) -> list[Candidate]:
    """Best first. Were every block's words placed at random, any would be found with a chance of at most `level`."""
    words, word_of = np.unique([token.strip().lower() for token in encoded.labels.pieces], return_inverse=True)
    groups = np.arange(encoded.num_blocks)[:, None]
    if encoded.dictionary.frames.shape[1] == 1:
        groups = np.concatenate([groups, encoded.neighbours(latents - 1, groups[:, 0]).blocks], axis=1)
    row_words, sizes = word_of[encoded.labels.ids], encoded.dictionary.sizes
    tried = [
        found
        for group in tqdm(groups, desc="Looking for shapes", unit="block", delay=5, leave=False)
        if (found := _measure(encoded, group, row_words, sizes))
    ]
    candidates = []
    for group, chosen, points, document_share in tried:
        p_values = shape_p_values(points) * len(SHAPES) * len(tried)
        if p_values.min() < level:
            # Points on a ring or a line also have near neighbours, so they would pass for clusters too.
            shape = int(p_values[:2].argmin()) if p_values[:2].min() < level else 2
            plane = (points - points.mean(0)) @ principal_axes(points)[:2].T
            order = np.argsort(np.arctan2(*plane.T) if SHAPES[shape] == "ring" else plane[:, 0])
            about = group.tolist(), SHAPES[shape], float(p_values[shape]), document_share
            candidates.append(Candidate(*about, words[chosen[order]].tolist(), plane[order]))
    return sorted(candidates, key=lambda candidate: (candidate.shape == "clusters", -candidate.score))


def judge_families(candidates: Sequence[Candidate], judge: Judge) -> list[Candidate]:
    """Adds a language model's opinion of whether each one's words belong together."""
    question = "Do most of these words belong to one family of meaning? Answer yes or no.\n\nWords: "
    answers = judge.ask([question + ", ".join(map(repr, each.labels)) for each in candidates], 4, "Judging")
    return [
        dataclasses.replace(each, is_family=yes_or_no(answer)) for each, answer in zip(candidates, answers, strict=True)
    ]


def _measure(
    encoded: EncodedCorpus, group: Int[np.ndarray, " n"], row_words: Int[np.ndarray, " N"], sizes: Int[np.ndarray, " G"]
) -> tuple[np.ndarray, Int[np.ndarray, " m"], Float[np.ndarray, "m b"], float] | None:
    """The words that bring the block most energy, and their mean directions, unless those are noise."""
    firing = encoded.firing(group[0])
    words, of, counts = np.unique(row_words[firing.rows], return_inverse=True, return_counts=True)
    energies = firing.norms**2
    totals = np.bincount(of, energies, len(words)) * (counts >= _FEWEST_USES)
    count = next((count for count in _WORD_COUNTS if count <= np.count_nonzero(totals)), 0)
    if not count or sizes[group].sum() < 2:
        return None
    chosen = np.argsort(-totals, kind="stable")[:count]
    is_used = np.isin(of, chosen) & (energies > 0)
    rows, is_word = firing.rows[is_used], (chosen[:, None] == of[is_used]).astype(np.float32)
    codes = np.hstack(
        [firing.coordinates[is_used, : sizes[group[0]]], *(encoded.firing(i).at(rows) for i in group[1:])]
    )
    means = is_word @ (codes / np.linalg.norm(codes, axis=1, keepdims=True)) / is_word.sum(1)[:, None]
    within = (1 - (means**2).sum(1)) @ counts[chosen] / (counts[chosen] - 1).sum()
    if means.var(0).sum() <= max(_LEAST_SIGNAL * (within / counts[chosen]).mean(), 1e-8):
        return None
    by_document = np.bincount(encoded.codes.document_ids[rows], energies[is_used])
    directions = means / np.linalg.norm(means, axis=1, keepdims=True)
    return group, words[chosen], directions, float(by_document.max() / by_document.sum())
