"""What a dictionary's prediction costs the language model, when it takes the place of the model's own activations."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from tqdm import tqdm

from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from bsf_jax.lm import LOGITS, LanguageModel, Place, Replacement, Tokens

_LOGITS_PER_DEVICE = 2**25
_MOST_POSITIONS = 1024  # on a device, however small the vocabulary is
_SHORTEST_PADDED_WINDOW = 16

Activations = Float[np.ndarray, "N d"]


def spliced_losses(
    model: LanguageModel,
    reads: Site,
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    mask: Normalization,
    predictors: Sequence[Callable[[Activations, Activations], Iterable[Activations]]],
    writes: Place | None = None,
) -> list[dict[str, float]]:
    """Returns, for each prediction, what splicing it in does to the model's loss, in nats a token.

    `clean_loss` is the model's own cross-entropy, and `loss_rise` what the prediction adds to it. `recovered` is the
    share of the damage of zeros at `writes` that the prediction avoids. `kl` is from the clean logits.
    Delimiters and masked tokens pass through unchanged, and their logits are not counted.

    Args:
        model: The language model.
        reads: Where the predictors' input comes from, and what its windows are like.
        token_ids: Windows without their delimiters, end to end.
        lengths: The tokens in each window.
        mask: Says from the input which tokens are replaced.
        predictors: Each is given the activations at `reads` and at `writes`, and yields predictions of the latter.
        writes: By default, the place that is read.
    """
    writes = writes or reads.place
    sums = []  # for each pass: the cross-entropy and KL with the model's own activations, zeros, and each prediction
    counts = np.zeros(2)
    with tqdm(total=len(token_ids), desc="Splicing", unit="tok", unit_scale=True, delay=2, leave=False) as bar:
        for tokens, is_text in _passes(model, reads, token_ids, lengths):
            x, own, clean = model.run(tokens, [reads.place, writes, LOGITS])
            x = np.asarray(x)
            is_replaced = is_text & mask.keeps(x)
            has_next_token = np.pad(is_text[:, 1:], ((0, 0), (0, 1)))
            is_counted = np.stack([is_replaced & has_next_token, is_replaced])
            target = np.asarray(own)[is_replaced]
            predictions = (each for predict in predictors for each in predict(x[is_replaced], target))
            losses = [_losses(clean, clean, tokens.ids)]
            for prediction in itertools.chain([np.zeros_like(target)], predictions):
                changed = np.array(own)
                changed[is_replaced] = prediction
                (logits,) = model.run(tokens, [LOGITS], [Replacement(writes.layer, changed, writes.site)])
                losses.append(np.asarray(_losses(clean, logits, tokens.ids)))
            sums.append(np.array(losses, np.float64).sum((2, 3), where=is_counted))
            counts += is_counted.sum((1, 2))
            bar.update(int(is_text.sum()))
    if not counts.all():
        raise BsfError("No window has two tokens, so there is no prediction to score.")
    (clean_loss, _), (zeros_loss, _), *spliced = (np.sum(sums, axis=0) / counts).tolist()
    return [
        {
            "clean_loss": clean_loss,
            "loss_rise": loss - clean_loss,
            "recovered": (zeros_loss - loss) / (zeros_loss - clean_loss),
            "kl": kl,
        }
        for loss, kl in spliced
    ]


def _passes(
    model: LanguageModel, site: Site, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> Iterator[tuple[Tokens, Bool[np.ndarray, "n T"]]]:
    """Yields passes of few different shapes, with one window in each row, and which of their tokens are text."""
    opening, closing = delimiters = delimiters_of(model.repository, site.delimiters)
    most_positions = min(_MOST_POSITIONS, _LOGITS_PER_DEVICE // model.vocabulary_size)
    windows = np.split(token_ids, lengths.cumsum()[:-1])
    powers_of_two = 2 ** np.ceil(np.log2(lengths + delimiters.positions)).astype(int)
    padded_lengths = np.minimum(np.maximum(powers_of_two, _SHORTEST_PADDED_WINDOW), site.context_length)
    for length in np.unique(padded_lengths):
        alike = np.flatnonzero(padded_lengths == length)
        count = max(1, most_positions // length) * jax.local_device_count()
        for members in np.split(alike, range(count, len(alike), count)):
            ids = np.zeros((count, length), np.int32)
            for row, member in enumerate(members):
                ids[row, : lengths[member] + delimiters.positions] = [*opening, *windows[member], *closing]
            text_stops = len(opening) + np.pad(lengths[members], (0, count - len(members)))[:, None]
            columns = np.arange(length)
            is_text = (len(opening) <= columns) & (columns < text_stops)
            yield Tokens.from_mask(ids, columns < text_stops + len(closing)), is_text


@jax.jit
def _losses(
    clean: Float[Array, "n T vocabulary"], logits: Float[Array, "n T vocabulary"], token_ids: Int[Array, "n T"]
) -> Float[Array, "2 n T"]:
    """Returns each prediction's cross-entropy (meaningless at a window's end), and its KL from the clean one."""
    clean = jax.nn.log_softmax(clean)
    logits = jax.nn.log_softmax(logits)
    losses = -jnp.take_along_axis(logits, jnp.roll(token_ids, -1, 1)[..., None], axis=2)[..., 0]
    return jnp.stack([losses, (jnp.exp(clean) * (clean - logits)).sum(-1)])
