"""The manifolds that the report shows: known families of words, and new shapes."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis import FAMILIES, EncodedCorpus
from bsf_jax.analysis.manifolds.discovery import Candidate, search_for_shapes
from bsf_jax.analysis.manifolds.search import Manifold, find_manifolds
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.report.figures import manifold_views, units_name
from bsf_jax.report.packing import rounded


@dataclasses.dataclass(frozen=True)
class Gallery:
    """What was found in a dictionary's codes."""

    known: list[Manifold]  # best first
    baseline: dict[str, Manifold]  # by the family's name
    skipped: list[str]  # why each of the other families could not be measured
    new: list[Candidate]
    tested: int  # how many blocks could be tested for a new shape

    @classmethod
    def of(cls, encoded: EncodedCorpus, baseline: EncodedCorpus | None) -> "Gallery":
        """Looks for every known family, in the baseline too, and for new shapes."""
        families = [] if patch_grid(encoded.vocabulary) else list(FAMILIES.values())
        known, skipped = find_manifolds(lambda _: encoded, families)
        known.sort(key=lambda manifold: (manifold.p_value, manifold.chance_order - manifold.order))
        others: list[Manifold] = []
        if baseline:
            latents = max(2, encoded.dictionary.frames.shape[1])  # as many as a block has dimensions
            others, _ = find_manifolds(lambda _: baseline, [manifold.family for manifold in known], latents)
        new, tested = search_for_shapes(encoded)
        return cls(known, {other.family.name: other for other in others}, skipped, new, tested)

    @property
    def found(self) -> list[Manifold]:
        """The known families whose order is better than chance."""
        return [manifold for manifold in self.known if manifold.is_found]

    def shapes(self) -> list[dict[str, Any]]:
        """Returns every shape that a block holds, for the page: first the known families, and then the new shapes."""
        known = [
            plots(manifold)[0] | {"blocks": manifold.blocks, "family": manifold.family.name, "order": manifold.order}
            for manifold in self.found
        ]
        return known + [_new_shape(candidate) for candidate in self.new]


def plots(manifold: Manifold, owner: str = "") -> list[dict[str, Any]]:
    """Returns what the page needs to draw each view of a known manifold. `owner` names a baseline in their titles."""
    family = manifold.family
    subject = f"The {family.name} in {owner}" if owner else f"The {family.name}"
    shared = {
        "shape": "ring" if family.is_ring else "line",
        "labels": manifold.captions,
        "placesInFamily": rounded(manifold.members / len(family.members), 3),
    }
    return [
        shared | {"title": f"{subject}. {caption}", "caption": caption, "points": _scaled(points)}
        for caption, points in manifold_views(manifold).items()
    ]


def _new_shape(candidate: Candidate) -> dict[str, Any]:
    return {
        "title": f"{units_name(candidate.blocks)}. A new shape: {candidate.shape}",
        "caption": "Each point is a word's mean direction",
        "shape": candidate.shape,
        "labels": candidate.labels,
        "points": _scaled(candidate.points),
        "blocks": candidate.blocks,
        "score": round(candidate.score, 2),
        "p": candidate.p_value,
        "documentShare": round(candidate.document_share, 3),
    }


def _scaled(points: Float[np.ndarray, "m 2"]) -> list[list[int]]:
    return rounded(1000 * points / max(np.abs(points).max(), 1e-30))
