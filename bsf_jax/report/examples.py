"""Chooses a block's examples: its strongest passages, and random ones from three bands of strength."""

import numpy as np
from jaxtyping import Bool, Int

STRONGEST = "Strongest"
# The other bands, as shares of the block's passages in order of strength.
_BANDS = {"Top tenth": (0, 0.1), "Upper half": (0.1, 0.5), "Lower half": (0.5, 1)}
_EXAMPLES_IN_ALL = 16_384  # the blocks share these in each band, so that a large dictionary's page stays small


def choose_examples(
    may_be_shown: Bool[np.ndarray, " passages"], block: int, num_blocks: int
) -> dict[str, Int[np.ndarray, " examples"]]:
    """Returns the ranks of each band's examples, among a block's passages in order of strength.

    A passage that is chosen when all may be shown is also chosen when fewer may, if it is one of them. So every
    passage that is quoted for a block is shown on its page.
    """
    per_band = int(np.clip(_EXAMPLES_IN_ALL // num_blocks, 2, 6))
    lots = np.random.default_rng(block).random(len(may_be_shown))
    ranks = np.flatnonzero(may_be_shown)
    strongest, others = np.split(ranks, [per_band + 2])
    bands = {STRONGEST: strongest}
    for name, (start, stop) in _BANDS.items():
        pool = others[(others >= int(start * len(lots))) & (others < int(stop * len(lots)))]
        bands[name] = np.sort(pool[np.argsort(lots[pool])[:per_band]])
    return bands
