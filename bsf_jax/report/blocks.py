"""What the report shows of each block: a line in the list of all blocks, and a page of its own."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.axes import BlockAxes
from bsf_jax.analysis.encoded import Firing
from bsf_jax.analysis.passages import Passages
from bsf_jax.analysis.tokens import main_tokens
from bsf_jax.formats.pictures import patch_grid
from bsf_jax.report.corpus import TOKENS_AFTER, TOKENS_BEFORE
from bsf_jax.report.packing import rounded

# The bands from which examples are drawn after the strongest, as shares of the block's passages in order of strength.
_BANDS = {"Top tenth": (0, 0.1), "Upper half": (0.1, 0.5), "Lower half": (0.5, 1)}
_POINTS_IN_ALL = 2_000_000  # the blocks share these, so that a large dictionary's page stays quick to open
_EXAMPLES_IN_ALL = 16_384  # likewise, for each band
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


class BlockPages:
    """Works out each block's page from its codes."""

    def __init__(self, encoded: EncodedCorpus):
        self._encoded = encoded
        self._is_images = patch_grid(encoded.vocabulary) is not None
        self._passages = Passages(encoded, len(encoded.vocabulary)) if self._is_images else Passages(encoded)
        self._points = int(np.clip(_POINTS_IN_ALL // encoded.num_blocks, 50, 400))
        self._examples = int(np.clip(_EXAMPLES_IN_ALL // encoded.num_blocks, 2, 6))

    def page(self, block: int) -> tuple[Summary, dict[str, Any]]:
        """Returns a block's summary and its page. The page of a block that never fires is empty."""
        firing = self._encoded.firing(block)
        norms = firing.norms
        if not norms.any():
            return Summary([], 0.0, 0.0, 0.0), {}
        size = self._encoded.dictionary.sizes[block]
        rng = np.random.default_rng(block)
        axes = BlockAxes.of(firing)
        peak = float(norms.max())
        bands = self._bands(firing, norms, rng)
        plotted = _sample_favouring_strong(norms, self._points, rng)
        quoted = self._quoted(firing, np.concatenate(list(bands.values())))

        offsets = axes.offsets(firing.coordinates)[:, : min(size, _MOST_AXES)]
        step = max(float(np.abs(offsets).max()), 1e-6) / _STEPS

        def codes(uses: Int[np.ndarray, " n"], axis_count: int) -> dict[str, Any]:
            return {
                "rowSteps": np.diff(firing.rows[uses], prepend=0).tolist(),
                "percents": rounded(100 * norms[uses] / peak),
                "offsets": rounded(offsets[uses, :axis_count].T / step),
            }

        energies = np.linalg.eigvalsh((firing.coordinates.T @ firing.coordinates).astype(np.float64))[::-1][:size]
        shares = energies.clip(0) / energies.sum()
        main = self._main_tokens(firing, norms)
        page = {
            "step": step,
            "centre": rounded((axes.axes @ axes.centre)[: offsets.shape[1]], 4),
            "spreads": rounded(axes.spreads[: offsets.shape[1]], 4),
            "points": codes(plotted, _MOST_AXES) | {"tokens": self._encoded.labels.at(firing.rows[plotted])},
            "quoted": codes(quoted, 2),
            "bands": {name: rows.tolist() for name, rows in bands.items() if len(rows)},
            "histogram": np.bincount(np.minimum(_BINS * norms / peak, _BINS - 1).astype(int)).tolist(),
            "energies": rounded(100 * shares, 1),
            "main": main,
        }
        if self._encoded.effects:
            page["effects"] = self._effects(block, axes)
        dimensions = float(1 / (shares**2).sum())
        return Summary(main["tokens"][:_LISTED_TOKENS], dimensions, peak, float(norms.mean())), page

    def _bands(
        self, firing: Firing, norms: Float[np.ndarray, " n"], rng: np.random.Generator
    ) -> dict[str, Int[np.ndarray, " examples"]]:
        """Chooses examples, each from a passage of its own, and returns the row of each one's strongest token."""
        by_strength = firing.rows[np.argsort(-norms)]
        _, firsts = np.unique(self._passages.of_row[by_strength], return_index=True)
        peaks = by_strength[np.sort(firsts)]
        strongest = self._examples + 2
        bands = {"Strongest": peaks[:strongest]}
        for name, (start, stop) in _BANDS.items():
            pool = peaks[max(strongest, int(start * len(peaks))) : int(stop * len(peaks))]
            bands[name] = pool[np.sort(rng.choice(len(pool), min(len(pool), self._examples), replace=False))]
        return bands

    def _quoted(self, firing: Firing, peaks: Int[np.ndarray, " examples"]) -> Int[np.ndarray, " n"]:
        """Returns the block's uses that the examples show, as places in `firing`."""
        if self._is_images:
            images = self._passages.of_row[peaks]
            bounds = self._passages.edges[[images, images + 1]]
        else:
            bounds = np.array([peaks - TOKENS_BEFORE, peaks + TOKENS_AFTER + 1])
        starts, stops = np.searchsorted(firing.rows, bounds)
        return np.unique(np.concatenate(list(map(np.arange, starts, stops))))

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
                "direction": rounded((axes.axes @ direction)[:_MOST_AXES], 2),
                "promoted": [vocabulary[token] for token in promoted],
                "suppressed": [vocabulary[token] for token in suppressed],
            }
            for direction, promoted, suppressed in zip(*(array[block] for array in effects), strict=True)
            if direction.any()
        ]


def _sample_favouring_strong(
    norms: Float[np.ndarray, " n"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Samples uses without replacement, in proportion to their squared norms. Weak uses are many, and say little."""
    keys = rng.exponential(size=len(norms)) / (norms**2 + 1e-30)
    return np.sort(np.argpartition(keys, min(count, len(norms) - 1))[:count])
