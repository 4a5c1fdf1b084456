"""Runs a language model over windows of tokens, and copies the activations of some places to the host."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.data.passes import Capacity, Pass, pack
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Site
from bsf_jax.formats.store import DTYPE
from bsf_jax.lm import LanguageModel, Place, Tokens

_PASSES_IN_FLIGHT = 2


class Captured:
    """What one pass computed at one place, rounded as a store rounds it. The devices may still be working on it.

    `rows` says which of the text's tokens lies at each position. It is -1 for delimiters and padding.
    """

    def __init__(self, site: Site, rows: Int[np.ndarray, "n *T"], activations: Float[Any, "n *T d"]):
        self.rows = rows
        self._site = site
        round_and_check = _round_and_check_on_devices if isinstance(activations, jax.Array) else _round_and_check
        self.activations, self._is_finite = round_and_check(activations, rows >= 0)

    def check_finite(self) -> None:
        """Waits for the pass, and raises if a token's row holds NaN or inf."""
        if not self._is_finite:
            raise BsfError(f"The model gave NaN or inf at {self._site.describe()}. Its weights may be damaged.")

    def by_device(self) -> list[tuple[Int[np.ndarray, "m *T"], Float[Any, "m *T d"]]]:
        """Returns the `rows` and the `activations` of the sequences that each device holds."""
        if isinstance(self.activations, jax.Array):
            return [(self.rows[shard.index[0]], shard.data) for shard in self.activations.addressable_shards]
        return [(self.rows, self.activations)]


def capture(
    model: LanguageModel, site: Site, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "N d"]:
    """Returns the activations of windows that lie end to end in `token_ids`, rounded as a store rounds them."""
    outputs = run_passes(model, pack_for(model, site, token_ids, lengths), [site])
    wait = start_copying(outputs, [np.empty((len(token_ids), model.width), DTYPE)])
    return wait()[0]


def pack_for(
    model: LanguageModel, site: Site, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]
) -> list[Pass]:
    """Returns the passes in which this host runs some windows through the model, with the site's delimiters."""
    delimiters = delimiters_of(model.repository, site.delimiters)
    longest = max(site.context_length, int(lengths.max()) + delimiters.positions)
    return pack(token_ids, lengths, delimiters, longest, Capacity.of_this_host())


def run_passes(model: LanguageModel, passes: Sequence[Pass], sites: Sequence[Site]) -> Iterator[list[Captured]]:
    """Yields what each pass computes at each of the sites. A pass starts only when its output is asked for."""
    places = [Place(site.layer, site.kind) for site in sites]
    for each in tqdm(passes, desc="Running the model", unit="pass", delay=20, leave=False):
        outputs = model.run(Tokens(each.token_ids, each.positions), places)
        yield [Captured(site, each.rows, output) for site, output in zip(sites, outputs, strict=True)]


def start_copying(
    passes: Iterable[list[Captured]], on_host: list[Float[np.ndarray, "N d"]]
) -> Callable[[], list[Float[np.ndarray, "N d"]]]:
    """Copies each place's activations into its array of `on_host`, in threads.

    It returns as soon as the last pass has started, so that the devices can be given their next work. The function
    that it returns waits for the copies, and gives those arrays.
    """
    in_flight = collections.deque[list[concurrent.futures.Future[None]]]()

    def copy(captured: Captured, whole: np.ndarray, rows: np.ndarray, activations: Any) -> None:
        captured.check_finite()
        is_token = rows >= 0
        whole[rows[is_token]] = np.asarray(activations)[is_token]

    copiers = concurrent.futures.ThreadPoolExecutor(jax.local_device_count() * len(on_host))
    for by_place in passes:
        places = zip(by_place, on_host, strict=True)
        in_flight.append(
            [copiers.submit(copy, each, whole, *part) for each, whole in places for part in each.by_device()]
        )
        if len(in_flight) > _PASSES_IN_FLIGHT:
            for future in in_flight.popleft():
                future.result()
    copiers.shutdown(wait=False)

    def wait() -> list[Float[np.ndarray, "N d"]]:
        for future in itertools.chain(*in_flight):
            future.result()
        return on_host

    return wait


def _round_and_check(activations: Float[Any, "*n d"], is_token: Bool[np.ndarray, "*n"]) -> tuple[Any, Bool[Any, ""]]:
    is_finite = activations.__array_namespace__().isfinite(activations).all(-1)
    return activations.astype(DTYPE), (is_finite | ~is_token).all()


_round_and_check_on_devices = jax.jit(_round_and_check)
