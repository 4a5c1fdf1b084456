"""The dictionaries that run on the devices. Start with `grassmannian.py`, which is the BSF itself."""

from bsf_jax.kinds import KINDS
from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.grassmannian import Grassmannian
from bsf_jax.model.thresholded import BatchTopK, GroupLasso
from bsf_jax.model.untied import Untied


def class_of(kind: str) -> type[ShardedDictionary]:
    """Returns the class that holds a kind's parameters. Each class follows whatever rule the kind has."""
    if KINDS[kind].is_tied:
        return Grassmannian
    if KINDS[kind].rule.cut != "threshold":
        return Untied
    return BatchTopK if kind == "batch_topk" else GroupLasso
