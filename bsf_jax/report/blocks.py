"""What the report shows of each block."""

from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.encoded import Firing
from bsf_jax.analysis.geometry import Neighbours
from bsf_jax.analysis.passages import Passages, shown_at

_BANDS = {"Strongest": (0, 0), "Top tenth": (0, 0.1), "Upper half": (0.1, 0.5), "Lower half": (0.5, 1)}
_SEARCHED_TOKENS = 12
_MOST_DETAILED_BLOCKS = 4096  # beyond this, each shows less, so that the page stays quick to open


def code_plane(firing: Firing) -> Float[np.ndarray, "n 2"]:
    """Each code's direction, on the two axes where directions vary most, from -1 to 1. A latent gives its size."""
    norms = np.maximum(firing.norms, 1e-30)
    if firing.coordinates.shape[1] == 1 or len(norms) < 2:
        return np.c_[firing.coordinates[:, 0] / norms.max(initial=1e-30), np.zeros(len(norms))]
    weights, directions = (norms / norms.max()) ** 4, firing.coordinates / norms[:, None]
    weights /= weights.sum()
    directions -= weights @ directions
    plane = directions @ np.linalg.eigh(directions.T @ (directions * weights[:, None]))[1][:, :-3:-1]
    return (plane / max(2.2 * (weights @ plane[:, 0] ** 2) ** 0.5, 1e-30)).clip(-1, 1)


class BlockPages:
    def __init__(self, encoded: EncodedCorpus, neighbours: Neighbours):
        self._encoded, self._neighbours, self._passages = encoded, neighbours, Passages(encoded)
        self._present = np.flatnonzero(encoded.dictionary.sizes)  # the blocks that have neighbours
        is_detailed = encoded.num_blocks <= _MOST_DETAILED_BLOCKS
        self._examples, self._points = (5, 400) if is_detailed else (2, 60)

    def page(self, block: int) -> tuple[list[str], dict[str, Any]]:
        """The tokens by which a search finds it, and its page. Numbers are whole percentages, which pack well."""
        encoded, rng = self._encoded, np.random.default_rng(block)
        if not len((firing := encoded.firing(block)).rows):
            return [], {"near": [[], []], "bands": []}
        near = [each[np.searchsorted(self._present, block)] for each in self._neighbours]
        page: dict[str, Any] = {"near": [near[0].tolist(), _percent(near[1])], "bands": []}
        norms, ranked = firing.norms, self._passages.peaks(firing)[0]
        marks = np.c_[100 * norms / max(norms.max(), 1e-30), 100 * code_plane(firing)].round().astype(int)
        shown = 0
        for name, (start, stop) in _BANDS.items():
            pool = ranked[max(shown, int(start * len(ranked))) : max(int(stop * len(ranked)), self._examples)]
            chosen = pool[np.sort(rng.choice(len(pool), min(len(pool), self._examples), replace=False))]
            page["bands"] += [[name, [self._example(each, firing, marks) for each in chosen]]] * bool(len(chosen))
            shown = self._examples
        # Weak codes are many and say little, so the strong are drawn more often.
        sample = np.argpartition(
            rng.exponential(size=len(norms)) / (norms**2 + 1e-30), min(self._points, len(norms) - 1)
        )[: self._points]
        page["points"] = [encoded.labels.at(firing.rows[sample]), *marks[sample].T.tolist()]
        energies = np.linalg.eigvalsh(firing.coordinates.T @ firing.coordinates)[::-1]
        page["axes"] = (
            (100 * energies / max(energies.sum(), 1e-30))
            .round(1)[: encoded.dictionary.sizes[block]]
            .astype(float)
            .round(1)
            .tolist()
        )
        ids, of = np.unique(encoded.labels.ids[firing.rows], return_inverse=True)
        leading = ids[np.argsort(-np.bincount(of, norms.astype(float) ** 4))[:_SEARCHED_TOKENS]]
        return [encoded.labels.pieces[token] for token in leading], page

    def _example(self, passage: int, firing: Firing, marks: np.ndarray) -> list[Any]:
        """Its document, its tokens, and for each active one: its place, its strength and its direction."""
        start, stop = self._passages.edges[passage : passage + 2]
        active = slice(*np.searchsorted(firing.rows, (start, stop)))
        document = self._encoded.documents[self._encoded.codes.document_ids[start]]
        tokens = self._encoded.tokens(slice(start, stop))
        places = firing.rows[active] - start
        if not all(tokens):
            places = shown_at(tokens)[places]
        # Of the tokens that share a character, the strongest is shown.
        shown = dict(sorted(zip(places.tolist(), marks[active].tolist(), strict=True)))
        return [document.origin, tokens, list(shown), list(shown.values())]


def _percent(values: np.ndarray) -> list[int]:
    return (100 * values).round().astype(int).tolist()
