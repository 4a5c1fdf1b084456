"""What a reconstruction costs the language model, when it takes the place of the model's own activations."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from tqdm import tqdm

from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.lm import LanguageModel

_LOGITS_PER_DEVICE = 2**25
_MOST_POSITIONS = 1024  # on a device, however small the vocabulary is
_SHORTEST_PADDED_WINDOW = 16

Reconstruct = Callable[[Float[np.ndarray, "N d"]], Float[np.ndarray, "N d"]]


def spliced_losses(
    model: LanguageModel,
    site: Site,
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    mask: Normalization,
    reconstructions: Sequence[Reconstruct],
) -> list[dict[str, float]]:
    """Returns, for each reconstruction, what it does to the model's predictions, in nats a token.

    `clean_loss` is the model's own cross-entropy, and `loss_rise` what the reconstruction adds to it. `recovered` is
    the share of the damage of zeros at the site that the reconstruction avoids. `kl` is from the clean predictions.
    Delimiters and masked tokens pass through unchanged, and their predictions are not counted.

    Args:
        model: The model that the site is in.
        site: Where the reconstructions take the place of the activations.
        token_ids: Windows without their delimiters, end to end.
        lengths: The tokens in each window.
        mask: Says which tokens are replaced.
        reconstructions: Each maps activations to what takes their place.
    """
    # The rows are the model's own activations, zeros, and each reconstruction. The columns are cross-entropy and KL.
    sums = np.zeros((2 + len(reconstructions), 2))
    counts = np.zeros(2)
    delimiters = delimiters_of(model.repository, site.delimiters)
    most_positions = _LOGITS_PER_DEVICE // model.vocabulary_size
    with tqdm(total=len(token_ids), desc="Splicing", unit="tok", unit_scale=True, delay=2, leave=False) as bar:
        for ids, is_token, is_text in _padded_passes(
            token_ids, lengths, delimiters, site.context_length, most_positions
        ):
            x = np.asarray(model.activations(ids, site.layer, is_token, site.kind))
            is_replaced = is_text & mask.keeps(x)
            has_next_token = np.pad(is_text[:, 1:], ((0, 0), (0, 1)))
            is_counted = np.stack([is_replaced & has_next_token, is_replaced])
            clean = model.logits(ids, is_token, (site.layer, x), site.kind)
            sums[0] += _summed_losses(clean, clean, ids, is_counted)
            for row, reconstruct in enumerate([_ablate, *reconstructions], start=1):
                changed = x.copy()
                changed[is_replaced] = reconstruct(x[is_replaced])
                logits = model.logits(ids, is_token, (site.layer, changed), site.kind)
                sums[row] += _summed_losses(clean, logits, ids, is_counted)
            counts += is_counted.sum((1, 2))
            bar.update(int(is_text.sum()))
    if not counts.all():
        raise BsfError("No window has two tokens, so there is no prediction to score.")
    (clean_loss, _), (zeros_loss, _), *spliced = (sums / counts).tolist()
    return [
        {
            "clean_loss": clean_loss,
            "loss_rise": loss - clean_loss,
            "recovered": (zeros_loss - loss) / (zeros_loss - clean_loss),
            "kl": kl,
        }
        for loss, kl in spliced
    ]


def _ablate(x: Float[np.ndarray, "N d"]) -> Float[np.ndarray, "N d"]:
    return np.zeros_like(x)


def _summed_losses(
    clean: Array, logits: Array, token_ids: Int[np.ndarray, "n T"], is_counted: Bool[np.ndarray, "2 n T"]
) -> Float[np.ndarray, " 2"]:
    return np.asarray(_losses(clean, logits, token_ids), np.float64).sum((1, 2), where=is_counted)


def _padded_passes(
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    delimiters: Delimiters,
    context_length: int,
    positions: int,
) -> Iterator[tuple[Int[np.ndarray, "n T"], Bool[np.ndarray, "n T"], Bool[np.ndarray, "n T"]]]:
    """Yields token ids, their mask, and which of them are text, with one window in each sequence.

    A device gets at most `positions`, or one window.
    """
    opening, closing = delimiters
    windows = np.split(token_ids, lengths.cumsum()[:-1])
    powers_of_two = 2 ** np.ceil(np.log2(lengths + delimiters.positions)).astype(int)
    padded_lengths = np.minimum(np.maximum(powers_of_two, _SHORTEST_PADDED_WINDOW), context_length)
    for length in np.unique(padded_lengths):
        alike = np.flatnonzero(padded_lengths == length)
        count = max(1, min(positions, _MOST_POSITIONS) // length) * jax.local_device_count()
        for members in np.split(alike, range(count, len(alike), count)):
            ids = np.zeros((count, length), np.int32)
            for row, member in enumerate(members):
                ids[row, : lengths[member] + delimiters.positions] = [*opening, *windows[member], *closing]
            text_stops = len(opening) + np.pad(lengths[members], (0, count - len(members)))[:, None]
            columns = np.arange(length)
            yield ids, columns < text_stops + len(closing), (len(opening) <= columns) & (columns < text_stops)


@jax.jit
def _losses(
    clean: Float[Array, "n T vocabulary"], logits: Float[Array, "n T vocabulary"], token_ids: Int[Array, "n T"]
) -> Float[Array, "2 n T"]:
    """Returns each prediction's cross-entropy (meaningless at a window's end), and its KL from the clean one."""
    clean = jax.nn.log_softmax(clean)
    logits = jax.nn.log_softmax(logits)
    losses = -jnp.take_along_axis(logits, jnp.roll(token_ids, -1, 1)[..., None], axis=2)[..., 0]
    return jnp.stack([losses, (jnp.exp(clean) * (clean - logits)).sum(-1)])
