"""Short passages of encoded text, as examples of where a block is active and where it is not."""

import numpy as np
from jaxtyping import Int

from bsf_jax.analysis.encoded import EncodedCorpus, Firing

_PASSAGE_TOKENS = 32


def shown_at(tokens: list[str]) -> Int[np.ndarray, " n"]:
    """Returns the place at which to highlight each token.

    A token that holds only the start of a character has no text, so it is highlighted on the next token that has.

    >>> shown_at(["caf", "", "é"]).tolist()
    [0, 2, 2]
    """
    places = np.arange(len(tokens))
    with_text = np.flatnonzero([bool(token) for token in tokens])
    if not len(with_text):
        return places
    return with_text[np.searchsorted(with_text, places).clip(max=len(with_text) - 1)]


class Passages:
    """Cuts each window into numbered passages of 32 tokens. None overlaps another, or spans two documents."""

    def __init__(self, encoded: EncodedCorpus):
        self._encoded = encoded
        is_first = (encoded.codes.positions - 1) % _PASSAGE_TOKENS == 0  # positions are counted from 1
        self.edges = np.append(np.flatnonzero(is_first), len(is_first))
        self._of_row = is_first.cumsum() - 1

    def strongest(self, firing: Firing) -> Int[np.ndarray, " n"]:
        """Returns the passages in which a block is active, ordered by its largest norm in each, strongest first."""
        passages, firsts = np.unique(self._of_row[firing.rows], return_index=True)
        return passages[np.argsort(-np.maximum.reduceat(firing.norms, firsts))]

    def text(self, passage: int, marking: Firing | None = None) -> str:
        """Returns a passage on one line. Tokens where `marking` reaches half of its peak stand between << and >>."""
        rows = np.arange(self.edges[passage], self.edges[passage + 1])
        tokens = self._encoded.tokens(rows)
        if marking:
            norms = np.linalg.norm(marking.at(rows), axis=1)
            marked = set(shown_at(tokens)[norms >= norms.max() / 2].tolist())
            tokens = [f"<<{token}>>" if place in marked and token else token for place, token in enumerate(tokens)]
        text = "".join(tokens).replace(">><<", "").replace("<< ", " <<")
        return " ".join(text.split())
