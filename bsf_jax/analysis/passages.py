"""Short passages of encoded text, as examples of where a block is active and where it is not."""

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.analysis.encoded import EncodedCorpus, Firing

PASSAGE_TOKENS = 32


def shown_at(tokens: list[str]) -> Int[np.ndarray, " n"]:
    """Returns the token on which to mark each token. One that spells nothing is marked on the next that does."""
    spelled = np.flatnonzero(list(map(bool, tokens)))
    if not len(spelled):
        return np.arange(len(tokens))
    return spelled[np.searchsorted(spelled, np.arange(len(tokens))).clip(max=len(spelled) - 1)]


class Passages:
    """Each window is cut into passages, so none overlaps another or spans two documents."""

    def __init__(self, encoded: EncodedCorpus):
        self._encoded = encoded
        is_first = (encoded.codes.positions - 1) % PASSAGE_TOKENS == 0
        self.edges = np.append(np.flatnonzero(is_first), len(is_first))
        self._of_row = is_first.cumsum() - 1

    def peaks(self, firing: Firing) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """The passages in which the block is active, strongest first, and its largest norm in each."""
        of = self._of_row[firing.rows]
        firsts = np.flatnonzero(np.diff(of, prepend=-1))
        peaks = np.maximum.reduceat(firing.norms, firsts) if len(of) else np.empty(0)
        order = np.argsort(-peaks)
        return of[firsts][order], peaks[order]

    def rows(self, passage: int) -> Int[np.ndarray, " n"]:
        return np.arange(self.edges[passage], self.edges[passage + 1])

    def text(self, passage: int, marking: Firing | None = None) -> str:
        """On one line. Tokens on which `marking` reaches half of its peak here stand between << and >>."""
        tokens = self._encoded.tokens(rows := self.rows(passage))
        if marking:
            norms = np.linalg.norm(marking.at(rows), axis=1)
            marked = set(shown_at(tokens)[2 * norms >= norms.max()].tolist())
            tokens = [f"<<{token}>>" if place in marked and token else token for place, token in enumerate(tokens)]
        return " ".join("".join(tokens).replace(">><<", "").replace("<< ", " <<").split())
