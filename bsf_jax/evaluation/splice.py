"""What a reconstruction costs the language model, when it takes the residual stream's place."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from bsf_jax.data.passes import forward_passes
from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from bsf_jax.lm import LanguageModel

_LOGITS_PER_DEVICE = 2**25

Reconstruct = Callable[[Float[np.ndarray, "N d"]], Float[np.ndarray, "N d"]]


def spliced_losses(
    model: LanguageModel,
    site: Site,
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    mask: Normalization,
    reconstructions: Sequence[Reconstruct],
) -> list[dict[str, float]]:
    """In nats a token. BOS and masked tokens pass through unchanged, and their predictions are not counted."""
    sums, count = np.zeros((2 + len(reconstructions), 2)), np.zeros(2)
    bos, most = model.repository.opening_token, _LOGITS_PER_DEVICE // model.vocabulary_size
    with tqdm(total=len(token_ids), desc="Splicing", unit="tok", unit_scale=True, delay=2, leave=False) as bar:
        for each in forward_passes(token_ids, lengths, bos, site.context_length, most):
            residual = np.asarray(model.residual(each.token_ids, site.layer, each.mask))
            is_replaced = each.mask & mask.keeps(residual)
            is_replaced[:, 0] = False
            is_counted = np.stack([is_replaced & np.pad(each.mask[:, 1:], ((0, 0), (0, 1))), is_replaced])
            clean = model.logits(each.token_ids, each.mask, (site.layer, residual))
            for row, reconstruct in enumerate([None, np.zeros_like, *reconstructions]):
                logits = clean
                if reconstruct:
                    changed = residual.copy()
                    changed[is_replaced] = reconstruct(residual[is_replaced])
                    logits = model.logits(each.token_ids, each.mask, (site.layer, changed))
                sums[row] += np.asarray(_losses(clean, logits, each.token_ids), np.float64).sum(
                    (1, 2), where=is_counted
                )
            count += is_counted.sum((1, 2))
            bar.update(len(each.rows))
    if not count.all():
        raise BsfError("No window has two tokens, so there is no prediction to score.")
    (clean, _), (ablated, _), *spliced = (sums / count).tolist()
    return [
        {"clean_loss": clean, "loss_rise": loss - clean, "recovered": (ablated - loss) / (ablated - clean), "kl": kl}
        for loss, kl in spliced
    ]


@jax.jit
def _losses(
    clean: Float[Array, "n T vocabulary"], logits: Float[Array, "n T vocabulary"], token_ids: Int[Array, "n T"]
) -> Float[Array, "2 n T"]:
    """Each prediction's cross-entropy, which means nothing at a window's end, and its KL from the clean one."""
    clean, logits = jax.nn.log_softmax(clean), jax.nn.log_softmax(logits)
    losses = -jnp.take_along_axis(logits, jnp.roll(token_ids, -1, 1)[..., None], axis=2)[..., 0]
    return jnp.stack([losses, (jnp.exp(clean) * (clean - logits)).sum(-1)])
