"""Blocks that find their own size. `docs/adaptive.md` gives the method.

A block's unused rows are zeros, which stay zeros, so the step is that of fixed blocks. Every so often a review changes
the rows: `evidence` is gathered on the mesh, `decisions` are made on the host, and `review` carries them out.
"""

from bsf_jax.training.adaptive.review import AdaptiveBlocks

__all__ = ["AdaptiveBlocks"]
