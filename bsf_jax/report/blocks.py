"""What the report shows of each block: a line in the list of all blocks, and a page of its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.encoded import Firing
from bsf_jax.analysis.geometry import Neighbours
from bsf_jax.analysis.measures.agreement import Agreement
from bsf_jax.formats.codes import Effects
from bsf_jax.formats.windows import ranges
from bsf_jax.report.packing import rounded
from bsf_jax.report.quotes import NOT_QUOTED, Quotes, Surroundings

BLOCKS_PER_PART = 32
# The blocks share the points, and the examples of each band, so that a large dictionary's page stays quick to open.
_POINTS_IN_ALL = 2_000_000
_EXAMPLES_IN_ALL = 16_384
_RANDOM_BANDS = {"Top tenth": (0, 0.1), "Upper half": (0.1, 0.5), "Lower half": (0.5, 1)}  # as shares of the ranks
_MOST_AXES = 8
_STEPS = 250  # an offset is kept as a whole number of steps, of which the largest has this many
_BINS = 24
_MAIN_TOKENS = 12


class Summary(NamedTuple):
    """What the list of all blocks needs of one."""

    main_tokens: list[tuple[str, int, float]]  # each with its uses and its mean strength, strongest first
    dimensions: float = 0.0  # the effective number: (Σλ)² / Σλ², of the energies along its principal axes
    peak: float = 0.0  # its largest norm
    strength: float = 0.0  # its mean norm where it is active
    word_strength: float = 0.0  # the same, counting 0 on tokens that are not words


class BlockPages:
    """Works out each block's page from its codes.

    Attributes:
        summaries: Each block's summary.
        quotes: The excerpts that the pages show. They are at most `quoted_share` of the corpus.
    """

    def __init__(self, encoded: EncodedCorpus, quoted_share: float):
        self._encoded = encoded
        self._surroundings = Surroundings(encoded)
        self._points = int(np.clip(_POINTS_IN_ALL // encoded.num_blocks, 50, 400))
        self._per_band = int(np.clip(_EXAMPLES_IN_ALL // encoded.num_blocks, 2, 6))
        self._is_word = np.array([_is_word(piece) for piece in encoded.labels.pieces])
        self.summaries = []
        wishes = []
        for block in tqdm(range(encoded.num_blocks), desc="Choosing passages", unit="block", delay=5, leave=False):
            firing = encoded.firing(block)
            self.summaries.append(self._summary(firing))
            peak_rows = firing.rows[self._surroundings.peaks(firing.rows, firing.norms)]
            bands = self._choose_examples(block, may_be_shown=np.ones(len(peak_rows), bool))
            wishes.append(peak_rows[np.concatenate(list(bands.values()))])
        self.quotes = Quotes(encoded, self._surroundings, wishes, quoted_share)

    def parts(self, neighbours: Neighbours, agreement: Agreement | None) -> Iterator[list[dict[str, Any]]]:
        """Yields the pages, a few at a time. `neighbours` are those of the blocks that are not empty."""
        sizes = self._encoded.dictionary.sizes
        place_in_neighbours = np.cumsum(sizes > 0) - 1
        without_examples = 0
        part = []
        for block in tqdm(range(len(sizes)), desc="Writing blocks", unit="block", delay=5, leave=False):
            page = self._page(block) if self.summaries[block].peak else {}
            if sizes[block]:
                page["neighbours"] = neighbours.blocks[place_in_neighbours[block]].tolist()
                page["overlaps"] = rounded(neighbours.overlaps[place_in_neighbours[block]], 2)
                page["match"] = agreement and _match(agreement, block)
            without_examples += page.get("bands") == {}
            part.append(page)
            if len(part) == BLOCKS_PER_PART or block == len(sizes) - 1:
                yield part
                part = []
        if len(self.quotes.rows):
            cause = "a block's passages lie outside the quoted share of the corpus, which --quoted-share raises"
            left_out.report(without_examples, "example list", cause)

    def _summary(self, firing: Firing) -> Summary:
        norms = firing.norms
        if not norms.any():
            return Summary([])
        labels = self._encoded.labels
        token_ids = labels.ids[firing.rows]
        main = main_tokens(token_ids, norms, _MAIN_TOKENS)
        tokens = [labels.pieces[token] for token in main.ids]
        return Summary(
            main_tokens=list(zip(tokens, main.uses.tolist(), rounded(main.strengths, 1), strict=True)),
            dimensions=1 / (_moments(firing.coordinates) ** 2).sum(),
            peak=norms.max(),
            strength=norms.mean(),
            word_strength=(norms * self._is_word[token_ids]).mean(),
        )

    def _choose_examples(self, block: int, may_be_shown: Bool[np.ndarray, " passages"]) -> dict[str, np.ndarray]:
        """Returns the ranks of each band's examples, among a block's passages in order of strength.

        A passage that is chosen when all may be shown is also chosen when fewer may, if it is one of them. So every
        passage that is quoted for a block is shown on its page.
        """
        lots = np.random.default_rng(block).random(len(may_be_shown))
        strongest, others = np.split(np.flatnonzero(may_be_shown), [self._per_band + 2])
        bands = {"Strongest": strongest}
        for name, (start, stop) in _RANDOM_BANDS.items():
            pool = others[(others >= int(start * len(lots))) & (others < int(stop * len(lots)))]
            bands[name] = np.sort(pool[np.argsort(lots[pool])[: self._per_band]])
        return bands

    def _page(self, block: int) -> dict[str, Any]:
        """Returns the page of a block that fires: a sample of its codes, its examples, and the codes in those."""
        rows, coordinates = self._encoded.firing(block)
        firing = Firing(rows, coordinates[:, : self._encoded.dictionary.sizes[block]])
        norms = firing.norms
        strengths = norms / norms.max()
        axes = BlockAxes.of(firing)
        offsets = axes.offsets(firing.coordinates)[:, :_MOST_AXES]
        step = max(float(np.abs(offsets).max()), 1e-6) / _STEPS
        places = self.quotes.place_of_row[rows]
        has_passage = self.quotes.has_passage[rows]

        def columns(uses: Int[np.ndarray, " n"], places: Int[np.ndarray, " all"], is_plot: bool) -> dict[str, Any]:
            uses = uses[np.lexsort((norms[uses], places[uses]))]  # and not in the order of the corpus
            return {
                "placeSteps": np.diff(places[uses], prepend=0).tolist(),
                "percents": rounded(100 * strengths[uses]),
                "offsets": rounded(offsets[uses, : _MOST_AXES if is_plot else 2].T / step),
                "tokens": self._encoded.labels.at(rows[uses]) if is_plot else [],
            }

        # The points are sampled in proportion to their energy, first from those that have a passage.
        lots = np.random.default_rng(block).exponential(size=len(norms)) / (norms**2 + 1e-30)
        plotted = np.lexsort((lots, ~has_passage))[: self._points]
        peaks = self._surroundings.peaks(rows, norms)
        bands = self._choose_examples(block, may_be_shown=has_passage[peaks])
        shown_rows = rows[peaks[np.concatenate(list(bands.values()))]]
        marked = np.unique(ranges(*np.searchsorted(rows, self._surroundings.passages(shown_rows))))
        return {
            "step": step,
            "centre": rounded((axes.axes @ axes.centre)[:_MOST_AXES], 4),
            "spread": rounded(axes.spreads[0], 4),
            "variations": rounded((axes.spreads**2 / max((axes.spreads**2).sum(), 1e-30))[:_MOST_AXES], 3),
            "moments": rounded(_moments(firing.coordinates @ axes.axes.T)[:_MOST_AXES, :_MOST_AXES], 3),
            "points": columns(plotted, np.where(has_passage, places, NOT_QUOTED), is_plot=True),
            "marks": columns(marked[places[marked] != NOT_QUOTED], places, is_plot=False),
            "passages": len(peaks),
            "bands": {
                name: {
                    "ranks": (ranks + 1).tolist(),
                    "places": places[peaks[ranks]].tolist(),
                    "strengths": rounded(norms[peaks[ranks]], 2),
                }
                for name, ranks in bands.items()
                if len(ranks)
            },
            "histogram": np.bincount(np.minimum(_BINS * strengths, _BINS - 1).astype(int)).tolist(),
            "mainTokens": self.summaries[block].main_tokens,
            "effects": self._encoded.effects and self._effects(self._encoded.effects, block, axes),
        }

    def _effects(self, effects: Effects, block: int, axes: BlockAxes) -> list[dict[str, Any]]:
        """Returns what each saved direction promotes and suppresses, and where it points on the block's axes."""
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


def _moments(coordinates: Float[np.ndarray, "n b"]) -> Float[np.ndarray, "b b"]:
    """Returns the second moments of some codes, as shares of their energy."""
    moments = coordinates.T.astype(np.float64) @ coordinates
    return moments / moments.trace()


def _match(agreement: Agreement, block: int) -> dict[str, Any]:
    """Returns what a block's page says of its match in a second dictionary."""
    return {
        "block": int(agreement.matches[block]),
        "overlap": rounded(agreement.overlaps[block], 2),
        "secondOverlap": rounded(agreement.second_overlaps[block], 2),
        "squaredCosines": rounded(agreement.squared_cosines[block, : agreement.sizes[block]], 2),
    }
