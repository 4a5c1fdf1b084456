"""A Grassmannian BSF whose blocks are chosen by their first row, the anchor.

z_g = gain_g * D_g x
keep the k blocks of largest z_g[0], if that is positive
reconstruction = the sum of D_g^T z_g over the kept blocks

The anchor finds a feature, as an SAE's latent does. The other rows learn what varies when that feature is present.
"""

from bsf_jax.model.grassmannian import Grassmannian
from bsf_jax.model.selection import Ranking


class Anchored(Grassmannian):
    """Ranks blocks by one row, so selection takes a b-th of the matmul."""

    def ranking(self) -> Ranking:
        """Scores a block by max(0, gain_g * D_g[0] x)^2."""
        return Ranking(self.frames[...], weights=self.gain[:, None], is_rectified=True)
