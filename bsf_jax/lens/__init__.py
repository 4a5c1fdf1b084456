"""`Lens`: a dictionary and its language model together, for research in a notebook. Start at `lens.py`."""

from bsf_jax.lens.attribution import Attribution
from bsf_jax.lens.block import Block, Example, Logits
from bsf_jax.lens.lens import Lens
from bsf_jax.lens.reading import Highlight, Reading
from bsf_jax.lens.search import Matches
from bsf_jax.lens.steering import Steering

__all__ = ["Attribution", "Block", "Example", "Highlight", "Lens", "Logits", "Matches", "Reading", "Steering"]
