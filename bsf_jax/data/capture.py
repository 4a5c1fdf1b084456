"""Runs a language model over windows of tokens, and copies their activations to the host."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.data.passes import Capacity, Pass, pack
from bsf_jax.errors import BsfError
from bsf_jax.formats.shard import DTYPE
from bsf_jax.formats.site import Site
from bsf_jax.lm import LanguageModel

_PASSES_IN_FLIGHT = 2


class PassOutput(NamedTuple):
    """What one forward pass computed. The devices may still be working on it."""

    rows: Int[np.ndarray, "n *T"]  # which of the text's tokens lies at each position, or -1 for delimiters and padding
    activations: list[Float[Any, "n *T d"]]  # for each layer


def capture(
    model: LanguageModel, site: Site, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "N d"]:
    """Returns the activations of windows that lie end to end in `token_ids`, rounded as a store rounds them."""
    outputs = run_passes(model, pack_for(model, site, token_ids, lengths), [site.layer], site.kind)
    wait = start_copying(model, outputs, len(token_ids), [site.layer])
    return wait()[0]


def pack_for(
    model: LanguageModel, site: Site, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> list[Pass]:
    """Returns the passes in which this host runs some windows through the model, with the site's delimiters."""
    delimiters = delimiters_of(model.repository, site.delimiters)
    longest = max(site.context_length, int(lengths.max()) + delimiters.positions)
    return pack(token_ids, lengths, delimiters, longest, Capacity.of_this_host())


def run_passes(model: LanguageModel, passes: Iterable[Pass], layers: Sequence[int], site: str) -> Iterator[PassOutput]:
    """Starts one pass at a time, as its output is asked for."""
    for each in passes:
        yield PassOutput(each.rows, model.packed_activations(each.token_ids, each.positions, layers, site))


def start_copying(
    model: LanguageModel, outputs: Iterable[PassOutput], count: int, layers: Sequence[int]
) -> Callable[[], list[Float[np.ndarray, "N d"]]]:
    """Copies the activations of `count` tokens to the host, in threads, rounded as a store rounds them.

    It returns as soon as the last pass has started, so that the devices can be given their next work. The function
    that it returns waits for the copies, and gives each layer's rows in order.
    """
    on_host = [np.empty((count, model.width), DTYPE) for _ in layers]
    in_flight = collections.deque[list[concurrent.futures.Future[None]]]()

    def copy(layer: int, whole: np.ndarray, rows: np.ndarray, part: Any, is_finite: Any) -> None:
        check_finite(model, layer, is_finite)
        is_token = rows >= 0
        whole[rows[is_token]] = np.asarray(part)[is_token]

    copiers = concurrent.futures.ThreadPoolExecutor(jax.local_device_count() * len(layers))
    with progress_bar(count) as bar:
        for rows, by_layer in outputs:
            copies = []
            for layer, whole, activations in zip(layers, on_host, by_layer, strict=True):
                rounded, is_finite = round_and_check(activations, rows >= 0)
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
        return on_host

    return wait


def round_and_check(activations: Float[Any, "*n d"], is_token: Bool[np.ndarray, "*n"]) -> tuple[Any, Bool[Any, ""]]:
    """Rounds to a store's type, and tells whether the tokens' rows are finite. Device arrays stay on the devices."""
    if isinstance(activations, jax.Array):
        return _round_and_check_on_devices(activations, is_token)
    return _round_and_check(activations, is_token)


def check_finite(model: LanguageModel, layer: int, is_finite: Bool[Any, ""]) -> None:
    """Waits for the flag of `round_and_check`, and raises if it is false."""
    if not is_finite:
        raise BsfError(f"{model.repository.name} gave NaN or inf at layer {layer}. Its weights may be damaged.")


def progress_bar(tokens: int) -> tqdm:
    """Returns a progress bar that appears only if the model takes long."""
    return tqdm(total=tokens, desc="Running the model", unit="tok", unit_scale=True, delay=20, leave=False)


def _round_and_check(activations: Any, is_token: Any) -> tuple[Any, Any]:
    is_finite = activations.__array_namespace__().isfinite(activations).all(-1)
    return activations.astype(DTYPE), (is_finite | ~is_token).all()


_round_and_check_on_devices = jax.jit(_round_and_check)


def _parts(array: Any) -> list[tuple[slice, Any]]:
    """Returns the sequences that each device holds, each with their place in the whole array."""
    if isinstance(array, jax.Array):
        return [(shard.index[0], shard.data) for shard in array.addressable_shards]
    return [(slice(None), array)]
