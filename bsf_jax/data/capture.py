"""Runs a language model over windows of tokens, and collects their activations."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.data.passes import forward_passes
from bsf_jax.errors import BsfError
from bsf_jax.formats.shard import DTYPE
from bsf_jax.lm import LanguageModel

Piece = tuple[Int[np.ndarray, " N"], list[Float[np.ndarray, "N d"]]]  # some rows, and their residuals at each layer


def run_windows(
    model: LanguageModel,
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    layers: Sequence[int],
    context_length: int,
) -> Iterator[Piece]:
    """Neither BOS nor padding gets a row."""
    for each in forward_passes(token_ids, lengths, model.repository.opening_token, context_length):
        yield each.rows, [np.asarray(x)[each.slots] for x in model.residuals(each.token_ids, layers, each.mask)]


def gather(
    model: LanguageModel, pieces: Iterable[Piece], count: int, layers: Sequence[int]
) -> list[Float[np.ndarray, "N d"]]:
    """Puts the pieces in their places, rounded as a store rounds them."""
    activations = [np.empty((count, model.width), DTYPE) for _ in layers]
    with tqdm(total=count, desc="Running the model", unit="tok", unit_scale=True, delay=20, leave=False) as bar:
        for rows, residuals in pieces:
            for layer, whole, residual in zip(layers, activations, residuals, strict=True):
                if not np.isfinite(residual).all():
                    name = model.repository.name
                    raise BsfError(f"{name} gave NaN or inf at layer {layer}. Its weights may be damaged.")
                whole[rows] = residual
            bar.update(len(rows))
    return activations
