"""Measures how well a dictionary reconstructs, how sparse it is, and how many bits its description takes."""

import dataclasses
import math
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from bsf_jax.analysis.device import NUMPY, Device
from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.geometry import nearest_blocks
from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError

DISTORTION = 0.1  # the FVU at which description lengths are given
_DENSE_RATE = 0.1  # a block is dense if it is active on more than this share of the tokens
_DUPLICATE_OVERLAP = 0.9  # two blocks are near-duplicates if they overlap more than this
_BITS_PER_WEIGHT = 16
_TOKENS_SHARING_THE_DICTIONARY = 1e8
_TINY = 1e-300


@dataclasses.dataclass
class Fvu:
    """The fraction of a target's variance that a prediction leaves unexplained, from sums over batches of tokens."""

    tokens: int = 0
    target_sum: Float[np.ndarray, " d"] | float = 0.0
    target_squares: float = 0.0
    error_squares: float = 0.0

    def add(self, target: Float[np.ndarray, "N d"], errors: Float[np.ndarray, "N d"]) -> None:
        """Adds a batch of targets, and what the prediction misses of them."""
        self.tokens += len(target)
        self.target_sum += target.sum(0, dtype=np.float64)
        self.target_squares += np.einsum("nd,nd->", target, target, dtype=np.float64)
        self.error_squares += np.einsum("nd,nd->", errors, errors, dtype=np.float64)

    def variance(self) -> float:
        """Returns the mean squared distance of the targets from their own mean."""
        scatter = self.target_squares - np.square(self.target_sum).sum() / max(1, self.tokens)
        if self.tokens < 2 or scatter <= 0:
            raise BsfError(f"The FVU is undefined: the {self.tokens} tokens that pass the mask do not vary.")
        return float(scatter / self.tokens)

    def value(self) -> float:
        """Returns the FVU."""
        return float(self.error_squares / self.variance() / self.tokens)


class Tally:
    """Collects sums over batches of tokens, and turns them into metrics. The batch size does not change the result.

    The sums are in the normalised space of the dictionary's output.
    """

    def __init__(self, dictionary: Dictionary):
        num_blocks, size, width = dictionary.frames.shape
        self.dictionary = dictionary
        self._fvu = Fvu()
        self._residual_sum = np.zeros(width)
        self._residual_outer = np.zeros((width, width))
        self._uses = np.zeros(num_blocks)
        self._code_sum = np.zeros((num_blocks, size))
        self._code_outer = np.zeros((num_blocks, size, size))
        self._support_bits = 0.0

    @property
    def tokens(self) -> int:
        """The number of tokens so far."""
        return self._fvu.tokens

    def add(self, target: Float[np.ndarray, "N d"], codes: Codes) -> None:
        """Adds a batch of codes, and the raw activations that they should predict. Leave out masked tokens first."""
        normalise = self.dictionary.output_normalization.apply
        target = normalise(target.astype(np.float32))
        residual = target - normalise(self.dictionary.decode(codes))
        self._fvu.add(target, residual)
        self._residual_sum += residual.sum(0, dtype=np.float64)
        self._residual_outer += residual.T @ residual

        is_active = codes.blocks >= 0
        blocks = codes.blocks[is_active]
        coordinates = codes.coordinates[is_active].astype(np.float64)
        self._uses += np.bincount(blocks, minlength=len(self._uses))
        np.add.at(self._code_sum, blocks, coordinates)
        np.add.at(self._code_outer, blocks, coordinates[:, :, None] * coordinates[:, None])
        self._support_bits += _log2_binomial(int(np.count_nonzero(self.dictionary.sizes)), is_active.sum(1)).sum()

    def metrics(self, distortion: float = DISTORTION) -> dict[str, Any]:
        """Returns the metrics of `bsf eval` so far, with description lengths at an FVU of `distortion`."""
        fvu = self._fvu.value()
        sizes = self.dictionary.sizes
        rates = self._uses / self.tokens
        energies = self._principal_energies(self._code_outer)
        dimensions = energies.sum(1) ** 2 / np.maximum((energies**2).sum(1), _TINY)
        bits = self._description_bits(rates, distortion * self._fvu.variance())
        return {
            "fvu": fvu,
            "active_blocks": float(rates.sum()),
            "active_latents": float(rates @ sizes),
            "dead": float((rates[sizes > 0] == 0).mean()),
            "dense": float((rates[sizes > 0] > _DENSE_RATE).mean()),
            "effective_dimensions": float(rates @ dimensions / max(rates.sum(), _TINY)),
            "description_bits": sum(bits.values()),
            "description_parts": bits,
        }

    def _principal_energies(self, moments: Float[np.ndarray, "G b b"]) -> Float[np.ndarray, "G b"]:
        """Returns the energy along each block's principal axes, given second moments of its codes."""
        stretches = self.dictionary.stretches
        return np.maximum(np.linalg.eigvalsh(stretches.mT @ moments @ stretches), 0)

    def _code_variances(self) -> Float[np.ndarray, "G b"]:
        """Returns the variance along each block's principal axes. A block with too few uses is taken about zero."""
        uses = self._uses[:, None, None]
        has_mean = uses > self._code_sum.shape[1]
        outer_of_sums = self._code_sum[:, :, None] * self._code_sum[:, None]
        scatter = self._code_outer - has_mean * outer_of_sums / np.maximum(uses, 1)
        return self._principal_energies(scatter / np.maximum(uses - has_mean, 1))

    def _description_bits(self, rates: Float[np.ndarray, " G"], allowed_error: float) -> dict[str, float]:
        """Returns the bits that a token takes, by part, if its squared error may be `allowed_error`.

        This is reverse water-filling: every axis of the codes and of the residual is stored to one level of error, and
        an axis whose variance is below that level is not stored.
        """
        codes = self._code_variances()
        mean_residual = self._residual_sum / self.tokens
        covariance = self._residual_outer / self.tokens - np.outer(mean_residual, mean_residual)
        residual = np.maximum(np.linalg.eigvalsh(covariance), 0)

        def excess_error(level: float) -> float:
            return rates @ np.minimum(codes, level).sum(1) + np.minimum(residual, level).sum() - allowed_error

        level = max(codes.max(), residual.max(), allowed_error)
        if excess_error(level) > 0:
            level = scipy.optimize.brentq(excess_error, 0, level, xtol=_TINY, rtol=1e-10)
        return {
            "support": float(self._support_bits / self.tokens),
            "codes": float(rates @ np.log2(np.maximum(codes / level, 1)).sum(1) / 2),
            "residual": float(np.log2(np.maximum(residual / level, 1)).sum() / 2),
            "dictionary": float(_free_weights(self.dictionary) * _BITS_PER_WEIGHT / _TOKENS_SHARING_THE_DICTIONARY),
        }


def duplicate_share(dictionary: Dictionary, device: Device = NUMPY) -> float:
    """Returns the share of blocks that nearly coincide with another."""
    overlaps = nearest_blocks(dictionary, 1, np.flatnonzero(dictionary.sizes), device).overlaps
    return float((overlaps > _DUPLICATE_OVERLAP).any(1).mean())


def _free_weights(dictionary: Dictionary) -> int:
    """Counts the numbers that define a dictionary. A subspace of b dimensions takes b (d - b)."""
    sizes = dictionary.sizes
    width = dictionary.frames.shape[2]
    weights = (sizes * (width - sizes)).sum()
    if dictionary.encoder is not None:
        weights += sizes.sum() * width
    return int(weights)


def _log2_binomial(total: int, chosen: np.ndarray) -> np.ndarray:
    """Returns the bits that say which `chosen` of `total` blocks are active."""
    return (-np.log(total + 1) - scipy.special.betaln(total - chosen + 1, chosen + 1)) / math.log(2)
