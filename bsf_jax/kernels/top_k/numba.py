"""Top-k on a CPU, in one pass over each row."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.cpu.best_lists import WITHOUT_SIGN, empty_lists, insert, read_lists
from bsf_jax.kernels.cpu.calls import call_on_all_cores, kernel


def top_k(energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
    """Returns the places of each row's k largest energies, largest first. Ties go to the lower place."""
    output = jax.ShapeDtypeStruct((len(energies), k), jnp.int32)
    return call_on_all_cores(_top_k, len(energies), 8 * energies.size, (output, output), (energies,))[0]


@kernel
def _top_k(
    start: int,
    stop: int,
    best: Int[np.ndarray, "B k"],
    best_bits: Int[np.ndarray, "B k"],
    energies: Float[np.ndarray, "B G"],
) -> None:
    bits = energies[start:stop].view(np.int32)
    lists = empty_lists(len(bits), best.shape[1])
    for token in range(len(bits)):
        bar = -1
        for block in range(bits.shape[1]):
            if bits[token, block] & WITHOUT_SIGN > bar:
                bar = insert(lists, token, block, bits[token, block])
    read_lists(lists, best[start:stop], best_bits[start:stop])
