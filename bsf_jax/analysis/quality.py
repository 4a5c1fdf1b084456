"""A dictionary's reconstruction and sparsity. Batches only add to sums, so their size does not matter."""

import math
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Float

from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.geometry import Nearest, nearest_blocks
from bsf_jax.errors import BsfError
from bsf_jax.formats.token_codes import Codes

DISTORTION = 0.1  # the FVU at which description lengths are given
DENSE_FROM = 0.1  # of the tokens
DUPLICATE_FROM = 0.9  # in overlap
_BITS_PER_WEIGHT, _TOKENS_SHARING_THE_DICTIONARY = 16, 1e8


class Tally:
    """Sums over tokens, in the dictionary's normalised space."""

    def __init__(self, dictionary: Dictionary):
        num_blocks, size, width = dictionary.frames.shape
        self.dictionary, self.tokens = dictionary, 0
        self._x, self._squares, self._support_bits = np.zeros(width), 0.0, 0.0
        self._residual, self._residual_outer = np.zeros(width), np.zeros((width, width))
        self._uses = np.zeros(num_blocks)
        self._code = np.zeros((num_blocks, size))
        self._code_outer = np.zeros((num_blocks, size, size))

    def add(self, x: Float[np.ndarray, "N d"], codes: Codes) -> None:
        """`x` is raw, and holds only tokens that pass the mask."""
        dictionary, is_active = self.dictionary, codes.blocks >= 0
        normalized = dictionary.normalization.apply(x.astype(np.float32))
        residual = normalized - dictionary.normalization.apply(dictionary.decode(codes))
        self.tokens += len(x)
        self._x += normalized.sum(0, dtype=np.float64)
        self._squares += np.einsum("nd,nd->", normalized, normalized, dtype=np.float64)
        self._residual += residual.sum(0, dtype=np.float64)
        self._residual_outer += residual.T @ residual
        blocks, coordinates = codes.blocks[is_active], codes.coordinates[is_active].astype(np.float64)
        self._uses += np.bincount(blocks, minlength=len(self._uses))
        np.add.at(self._code, blocks, coordinates)
        np.add.at(self._code_outer, blocks, coordinates[:, :, None] * coordinates[:, None])
        active, total = is_active.sum(1), np.count_nonzero(dictionary.sizes)
        self._support_bits += (
            -np.log(total + 1) - scipy.special.betaln(total - active + 1, active + 1)
        ).sum() / math.log(2)

    def metrics(self, distortion: float = DISTORTION) -> dict[str, Any]:
        variance = self._squares / max(1, self.tokens) - ((self._x / max(1, self.tokens)) ** 2).sum()
        if self.tokens < 2 or variance <= 0:
            raise BsfError(f"There is no FVU to give: the {self.tokens} tokens that pass the mask do not vary.")
        rates, energies = self._uses / self.tokens, self._spectra(self._code_outer)
        dimensions = energies.sum(1) ** 2 / np.maximum((energies**2).sum(1), 1e-300)
        bits = self._description(rates, distortion * variance)
        return {
            "fvu": float(np.trace(self._residual_outer) / self.tokens / variance),
            "active_blocks": float(rates.sum()),
            "active_latents": float(rates @ self.dictionary.sizes),
            "dead": float((rates[self.dictionary.sizes > 0] == 0).mean()),
            "dense": float((rates[self.dictionary.sizes > 0] > DENSE_FROM).mean()),
            "effective_dimensions": float(rates @ dimensions / max(rates.sum(), 1e-300)),
            "description_bits": sum(bits.values()),
            "description_parts": bits,
        }

    def _spectra(self, outer: Float[np.ndarray, "G b b"]) -> Float[np.ndarray, "G b"]:
        stretches = self.dictionary.stretches
        return np.maximum(np.linalg.eigvalsh(stretches.mT @ outer @ stretches), 0)

    def _description(self, rates: Float[np.ndarray, " G"], distortion: float) -> dict[str, float]:
        """Reverse water-filling, with one level for the codes' principal axes and the residual's."""
        uses, sizes, width = self._uses[:, None, None], self.dictionary.sizes, len(self._x)
        # A block that is seen too seldom to have a mean is coded about zero.
        has_mean = uses > self._code.shape[1]
        scatter = self._code_outer - has_mean * self._code[:, :, None] * self._code[:, None] / np.maximum(uses, 1)
        codes = self._spectra(scatter / np.maximum(uses - has_mean, 1))
        mean = self._residual / self.tokens
        residual = np.maximum(np.linalg.eigvalsh(self._residual_outer / self.tokens - np.outer(mean, mean)), 0)

        def excess(level: float) -> float:
            return rates @ np.minimum(codes, level).sum(1) + np.minimum(residual, level).sum() - distortion

        top = max(codes.max(), residual.max(), distortion)
        level = scipy.optimize.brentq(excess, 0, top, xtol=1e-300, rtol=1e-10) if excess(top) > 0 else top
        weights = (sizes * (width - sizes)).sum() + (0 if self.dictionary.traits.is_tied else sizes.sum() * width)
        return {
            "support": float(self._support_bits / self.tokens),
            "codes": float(rates @ np.log2(np.maximum(codes / level, 1)).sum(1) / 2),
            "residual": float(np.log2(np.maximum(residual / level, 1)).sum() / 2),
            "dictionary": float(weights * _BITS_PER_WEIGHT / _TOKENS_SHARING_THE_DICTIONARY),
        }


def duplicate_share(dictionary: Dictionary, nearest: Nearest = nearest_blocks) -> float:
    """The share of blocks that nearly coincide with another."""
    overlaps = nearest(dictionary, 1, np.flatnonzero(dictionary.sizes)).overlaps
    return float((overlaps > DUPLICATE_FROM).any(1).mean())
