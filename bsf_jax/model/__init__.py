"""The dictionaries that run on the devices. Start with `grassmannian.py`, which is the BSF itself."""

from bsf_jax.model.anchored import Anchored
from bsf_jax.model.batch_topk import BatchTopK
from bsf_jax.model.dictionary import ShardedDictionary
from bsf_jax.model.grassmannian import Grassmannian
from bsf_jax.model.thresholded import GroupLasso, SoftGroupLasso
from bsf_jax.model.untied import Untied

# The class of each kind in `bsf_jax.kinds.KINDS`.
CLASSES: dict[str, type[ShardedDictionary]] = {
    "grassmannian": Grassmannian,
    "anchored": Anchored,
    "vanilla": Untied,
    "group_lasso": GroupLasso,
    "soft_group_lasso": SoftGroupLasso,
    "batch_topk": BatchTopK,
    "sae": Untied,
    "jumprelu_sae": GroupLasso,
}
