"""Runs a language model over windows of tokens, and copies their activations to the host."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.data.passes import Capacity, Pass, pack
from bsf_jax.errors import BsfError
from bsf_jax.formats.shard import DTYPE
from bsf_jax.lm import LanguageModel

_PASSES_IN_FLIGHT = 2

# Which rows a pass computed, with -1 where it computed none, and their residuals at each layer.
Piece = tuple[Int[np.ndarray, "n *T"], list[Float[Any, "n *T d"]]]


def pack_for(
    model: LanguageModel, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"], context_length: int
) -> list[Pass]:
    """Returns the passes in which this host runs some windows through the model."""
    return pack(token_ids, lengths, model.repository.opening_token, context_length, Capacity.of_this_host())


def run_windows(
    model: LanguageModel,
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " n"],
    layers: Sequence[int],
    context_length: int,
) -> Iterator[Piece]:
    """Starts one pass at a time. Neither BOS nor padding gets a row."""
    for each in pack_for(model, token_ids, lengths, context_length):
        yield each.rows, model.packed_residuals(each.token_ids, each.positions, layers)


def collect_activations(
    model: LanguageModel, pieces: Iterable[Piece], count: int, layers: Sequence[int]
) -> list[Float[np.ndarray, "N d"]]:
    """Returns the `count` rows of each layer, in order, and rounded as a store rounds them."""
    return start_gathering(model, pieces, count, layers)()


def start_gathering(
    model: LanguageModel, pieces: Iterable[Piece], count: int, layers: Sequence[int]
) -> Callable[[], list[Float[np.ndarray, "N d"]]]:
    """Returns as soon as the last pass has started, so that the devices can be given their next work.

    The function that it returns waits for the result of `collect_activations`.
    """
    activations = [np.empty((count, model.width), DTYPE) for _ in layers]
    in_flight = collections.deque[list[concurrent.futures.Future[None]]]()

    def copy(layer: int, whole: np.ndarray, rows: np.ndarray, part: Any, is_finite: Any) -> None:
        check_finite(model, layer, is_finite)
        is_token = rows >= 0
        whole[rows[is_token]] = np.asarray(part)[is_token]

    copiers = concurrent.futures.ThreadPoolExecutor(jax.local_device_count() * len(layers))
    with progress_bar(count) as bar:
        for rows, residuals in pieces:
            copies = []
            for layer, whole, residual in zip(layers, activations, residuals, strict=True):
                rounded, is_finite = round_and_check(residual, rows >= 0)
                for index, part in _parts(rounded):
                    copies.append(copiers.submit(copy, layer, whole, rows[index], part, is_finite))
            in_flight.append(copies)
            if len(in_flight) > _PASSES_IN_FLIGHT:
                for future in in_flight.popleft():
                    future.result()
            bar.update(int((rows >= 0).sum()))
    copiers.shutdown(wait=False)

    def wait() -> list[Float[np.ndarray, "N d"]]:
        for copies in in_flight:
            for future in copies:
                future.result()
        return activations

    return wait


def round_and_check(residual: Float[Any, "*n d"], is_token: Bool[np.ndarray, "*n"]) -> tuple[Any, Bool[Any, ""]]:
    """Rounds to a store's type, and tells whether the tokens' rows are finite. It works where `residual` lies."""
    if not isinstance(residual, jax.Array):
        return _round_and_check(residual, is_token)
    return _round_and_check_on_devices(residual, is_token)


def check_finite(model: LanguageModel, layer: int, is_finite: Bool[Any, ""]) -> None:
    """Waits for the flag of `round_and_check`, and raises if it is false."""
    if not is_finite:
        raise BsfError(f"{model.repository.name} gave NaN or inf at layer {layer}. Its weights may be damaged.")


def progress_bar(tokens: int) -> tqdm:
    """It appears only if the model takes long."""
    return tqdm(total=tokens, desc="Running the model", unit="tok", unit_scale=True, delay=20, leave=False)


def _round_and_check(residual: Any, is_token: Any) -> tuple[Any, Any]:
    is_finite = residual.__array_namespace__().isfinite(residual).all(-1)
    return residual.astype(DTYPE), (is_finite | ~is_token).all()


_round_and_check_on_devices = jax.jit(_round_and_check)


def _parts(array: Any) -> list[tuple[slice, Any]]:
    """The sequences that each device holds."""
    if isinstance(array, jax.Array):
        return [(shard.index[0], shard.data) for shard in array.addressable_shards]
    return [(slice(None), array)]
