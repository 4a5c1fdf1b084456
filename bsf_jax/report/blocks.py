"""What the report shows of each block: a line in the list of all blocks, and a page of its own."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.encoded import Firing
from bsf_jax.formats.windows import ranges
from bsf_jax.report.examples import choose_examples
from bsf_jax.report.packing import rounded
from bsf_jax.report.quotes import NOT_QUOTED, Quotes, Surroundings

_POINTS_IN_ALL = 2_000_000  # the blocks share these, so that a large dictionary's page stays quick to open
_MOST_AXES = 8
_STEPS = 250  # an offset is kept as a whole number of steps, of which the largest has this many
_BINS = 24
_MAIN_TOKENS = 12
_LISTED_TOKENS = 6


class Summary(NamedTuple):
    """A block's line in the list."""

    tokens: list[str]  # its main tokens, strongest first
    dimensions: float  # the effective number: (Σλ)² / Σλ², of the energies along its principal axes
    peak: float  # its largest norm
    strength: float  # its mean norm where it is active
    word_strength: float  # the same, counting 0 on tokens that are not words


class BlockPages:
    """Works out each block's page from its codes.

    Attributes:
        quotes: The excerpts that the pages show. They are at most `quoted_share` of the corpus.
    """

    def __init__(self, encoded: EncodedCorpus, quoted_share: float):
        self._encoded = encoded
        self._surroundings = Surroundings(encoded)
        self._points = int(np.clip(_POINTS_IN_ALL // encoded.num_blocks, 50, 400))
        self._is_word = np.array([_is_word(piece) for piece in encoded.labels.pieces])
        blocks = tqdm(range(encoded.num_blocks), desc="Choosing passages", unit="block", delay=5, leave=False)
        wishes = [self._wishes(block) for block in blocks]
        self.quotes = Quotes(encoded, self._surroundings, wishes, quoted_share)

    def page(self, block: int) -> tuple[Summary, dict[str, Any]]:
        """Returns a block's summary and its page. The page of a block that never fires is empty."""
        rows, coordinates = self._encoded.firing(block)
        firing = Firing(rows, coordinates[:, : self._encoded.dictionary.sizes[block]])
        norms = firing.norms
        if not norms.any():
            return Summary([], 0.0, 0.0, 0.0, 0.0), {}
        axes = BlockAxes.of(firing)
        peak = float(norms.max())
        offsets = axes.offsets(firing.coordinates)[:, :_MOST_AXES]
        step = max(float(np.abs(offsets).max()), 1e-6) / _STEPS
        has_passage = self.quotes.has_passage[rows]

        def codes(uses: Int[np.ndarray, " n"], places: Int[np.ndarray, " n"], axis_count: int) -> dict[str, Any]:
            in_order = np.lexsort((norms[uses], places))  # and not in the order of the corpus
            uses = uses[in_order]
            return {
                "placeSteps": np.diff(places[in_order], prepend=0).tolist(),
                "percents": rounded(100 * norms[uses] / peak),
                "offsets": rounded(offsets[uses, :axis_count].T / step),
                "tokens": self._encoded.labels.at(rows[uses]),
            }

        plotted = _sample_points(norms, has_passage, self._points, np.random.default_rng(block))
        plotted_places = np.where(has_passage[plotted], self.quotes.place_of_row[rows[plotted]], NOT_QUOTED)
        examples, marked = self._examples(block, rows, norms)
        marks = codes(marked, self.quotes.place_of_row[rows[marked]], axis_count=2)
        del marks["tokens"]  # the excerpts have them

        on_axes = firing.coordinates.astype(np.float64) @ axes.axes.T
        moments = on_axes.T @ on_axes / (on_axes**2).sum()
        main = self._main_tokens(firing, norms)
        page = {
            "step": step,
            "centre": rounded((axes.axes @ axes.centre)[:_MOST_AXES], 4),
            "spread": rounded(axes.spreads[0], 4),
            "variations": rounded((axes.spreads**2 / max((axes.spreads**2).sum(), 1e-30))[:_MOST_AXES], 3),
            "moments": rounded(moments[:_MOST_AXES, :_MOST_AXES], 3),
            "points": codes(plotted, plotted_places, _MOST_AXES),
            "marks": marks,
            **examples,
            "histogram": np.bincount(np.minimum(_BINS * norms / peak, _BINS - 1).astype(int)).tolist(),
            "main": main,
        }
        if self._encoded.effects:
            page["effects"] = self._effects(block, axes)
        is_word = self._is_word[self._encoded.labels.ids[rows]]
        summary = Summary(
            tokens=main["tokens"][:_LISTED_TOKENS],
            dimensions=float(1 / (moments**2).sum()),
            peak=peak,
            strength=float(norms.mean()),
            word_strength=float((norms * is_word).mean()),
        )
        return summary, page

    def _wishes(self, block: int) -> Int[np.ndarray, " examples"]:
        """Returns the rows of the examples that a block would show if the whole corpus were quoted."""
        firing = self._encoded.firing(block)
        peaks = self._surroundings.peaks(firing.rows, firing.norms)
        bands = choose_examples(np.ones(len(peaks), bool), block, self._encoded.num_blocks)
        return firing.rows[peaks[np.concatenate(list(bands.values()))]]

    def _examples(
        self, block: int, rows: Int[np.ndarray, " n"], norms: Float[np.ndarray, " n"]
    ) -> tuple[dict[str, Any], Int[np.ndarray, " marked"]]:
        """Returns a block's examples for its page, and the uses that they mark, as indices into `rows`."""
        peaks = self._surroundings.peaks(rows, norms)
        chosen = choose_examples(self.quotes.has_passage[rows[peaks]], block, self._encoded.num_blocks)
        bands = {
            name: {
                "ranks": (ranks + 1).tolist(),
                "places": self.quotes.place_of_row[rows[peaks[ranks]]].tolist(),
                "strengths": rounded(norms[peaks[ranks]], 2),
            }
            for name, ranks in chosen.items()
            if len(ranks)
        }
        shown = rows[peaks[np.concatenate(list(chosen.values()))]]
        near = np.unique(ranges(*np.searchsorted(rows, self._surroundings.passages(shown))))
        return {"passages": len(peaks), "bands": bands}, near[self.quotes.place_of_row[rows[near]] != NOT_QUOTED]

    def _main_tokens(self, firing: Firing, norms: Float[np.ndarray, " n"]) -> dict[str, Any]:
        labels = self._encoded.labels
        main = main_tokens(labels.ids[firing.rows], norms, _MAIN_TOKENS)
        tokens = [labels.pieces[token] for token in main.ids]
        return {"tokens": tokens, "uses": main.uses.tolist(), "strengths": rounded(main.strengths, 1)}

    def _effects(self, block: int, axes: BlockAxes) -> list[dict[str, Any]]:
        """Returns what each saved direction promotes and suppresses, and where it points on the block's axes."""
        effects = self._encoded.effects
        assert effects is not None
        vocabulary = self._encoded.vocabulary
        return [
            {
                "direction": rounded((axes.axes @ direction[: len(axes.axes)])[:_MOST_AXES], 2),
                "promoted": [vocabulary[token] for token in promoted],
                "suppressed": [vocabulary[token] for token in suppressed],
            }
            for direction, promoted, suppressed in zip(*(array[block] for array in effects), strict=True)
            if direction.any()
        ]


def _is_word(token: str) -> bool:
    """Says whether a token is a word to read: four letters after a space, or any letters of another script."""
    letters = token.strip()
    if letters.isascii():
        return letters.isalpha() and len(letters) >= 4 and token[0].isspace()
    return letters[0].isalpha()


def _sample_points(
    norms: Float[np.ndarray, " n"], has_passage: Bool[np.ndarray, " n"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Samples uses in proportion to their squared norms: first those that have a passage, and then the others."""
    lots = rng.exponential(size=len(norms)) / (norms**2 + 1e-30)
    return np.lexsort((lots, ~has_passage))[:count]
