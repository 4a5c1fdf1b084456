"""How well a dictionary recovers planted factors."""

import numpy as np
from jaxtyping import Bool, Float

from bsf_jax.codes import Codes
from bsf_jax.synthetic.factors import Mixture

_SAME_FROM = 0.95  # the mean squared cosine of the principal angles
_CANDIDATES = 4


def is_recovered(
    planted: Float[np.ndarray, "factors size d"], subspaces: Float[np.ndarray, "G b d"]
) -> Bool[np.ndarray, " factors"]:
    """Returns whether some block has each factor's size and subspace. Both have orthonormal rows, and then zeros."""
    overlaps = (np.einsum("fsd,gbd->fgsb", planted, subspaces, optimize=True) ** 2).sum((2, 3))
    sizes = planted.any(-1).sum(1)[:, None]
    block_sizes = subspaces.any(-1).sum(1)
    return ((overlaps >= _SAME_FROM * sizes) & (sizes == block_sizes)).any(1)


def r_squared(sample: Mixture, codes: Codes) -> Float[np.ndarray, " factors"]:
    """Returns how well each factor's coordinates, where it is active, are predicted from its best block's code."""
    scores = []
    for factor in np.unique(sample.factors):
        rows, slots = np.nonzero(sample.factors == factor)
        truth = sample.coordinates[rows, slots]
        blocks = codes.blocks[rows]
        errors = [truth.var(0).sum()]
        for block in np.argsort(-np.bincount(blocks[blocks >= 0]))[:_CANDIDATES]:
            code = (codes.coordinates[rows] * (blocks == block)[..., None]).sum(1)
            design = np.c_[code, np.ones(len(rows))]
            errors.append((truth - design @ np.linalg.lstsq(design, truth)[0]).var(0).sum())
        scores.append(1 - min(errors) / errors[0])
    return np.array(scores)
