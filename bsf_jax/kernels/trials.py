"""Trials of the Pallas kernels against their references, on the real device and at the real sizes.

A kernel runs on whole arrays. Its reference runs only on a sample of their rows, so a trial fits where a step does.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.kernels.choice import Kernels, Sizes

_log = logging.getLogger(__name__)
_SAMPLED_ROWS = 64
_TOLERANCE = {"select": 0, "energy": 2e-2, "decode": 2e-2, "update": 1e-4}  # the matmuls may round to bfloat16

# It takes the kernels, the references, the sizes and the number of tokens, and returns what each of the two gives.
Trial = Callable[[Kernels, Kernels, Sizes, int], tuple[Any, Any]]


def verified(
    kernels: Kernels,
    requests: Mapping[str, str],
    sizes: Sizes,
    tokens: int,
    update_trial: Trial | None = None,
    on_each_host: Callable[[Callable[[], str | None]], list[str | None]] = lambda trial: [trial()],
) -> Kernels:
    """Returns the kernels to use. One that fails gives way to its reference, or stops the command if it was named.

    Args:
        kernels: Those that `choose` returned.
        requests: The config's `kernels` section.
        sizes: One device's share of the dictionary.
        tokens: One device's share of a batch.
        update_trial: The trial of the optimiser's step, for training.
        on_each_host: Returns a trial's result on every host. All must run one program, so one failure counts for all.
    """
    trials = {"select": _select, "energy": _energy, "decode": _decode, "update": update_trial}
    for operation, trial in trials.items():
        if not trial or getattr(kernels, operation) != "pallas":
            continue
        reference = dataclasses.replace(kernels, **{operation: getattr(Kernels(), operation)})
        run = jax.jit(functools.partial(trial, kernels, reference, sizes, tokens))
        if failures := list(filter(None, on_each_host(functools.partial(_failure_of, run, _TOLERANCE[operation])))):
            message = f"The Pallas kernel for kernels.{operation} failed its check on this device: {failures[0]}"
            if requests[operation] != "auto":
                raise BsfError(message)
            _log.warning(f"{message} Using the reference instead.")
            kernels = reference
    return kernels


def _failure_of(run: Callable[[], tuple[Any, Any]], tolerance: float) -> str | None:
    """Says how a trial failed, or returns None."""
    try:
        found, expected = jax.device_get(run())
    except Exception as error:  # lowering, compiling and launching each fail in their own way
        return cause_of(error)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        difference = np.abs(ours - theirs).max()
        if not difference <= tolerance * np.abs(theirs).max():
            return f"it differs from the reference by {difference:.3g}."
    return None


def sampled_rows(count: int) -> Int[np.ndarray, " n"]:
    """Returns some rows, spread evenly from the first row to the last."""
    return np.unique(np.linspace(0, count - 1, _SAMPLED_ROWS).astype(int))


def noise(seed: int, *shape: int) -> Float[Array, "..."]:
    """Returns uniform noise from -1 to 1. The barrier keeps XLA from working it out while it compiles."""
    return jax.random.uniform(jax.lax.optimization_barrier(jax.random.key(seed)), shape, minval=-1)


def _select(kernels: Kernels, reference: Kernels, sizes: Sizes, tokens: int) -> tuple[Array, Array]:
    rows = sampled_rows(max(tokens, 4))
    energies = jnp.abs(noise(0, max(tokens, 4), sizes.num_blocks))
    energies = energies.at[rows[0]].set(0)
    energies = energies.at[rows[1]].set(jnp.round(3 * energies[rows[1]]))
    energies = energies.at[rows[2], ::7].set(jnp.inf)
    energies = energies.at[rows[3], -1].set(jnp.nan)
    ranking = jnp.argsort(energies[rows], descending=True, stable=True)  # NaN comes first
    return kernels.top_k(energies, sizes.k)[rows], ranking[:, : sizes.k]


def _energy(kernels: Kernels, reference: Kernels, sizes: Sizes, tokens: int) -> tuple[Array, Array]:
    frames = noise(0, sizes.num_blocks, sizes.ranked_rows, sizes.width)
    gains = 1 + noise(1, sizes.num_blocks, sizes.ranked_rows) / 2
    x = noise(2, tokens, sizes.width)
    rows = sampled_rows(tokens)
    is_rectified = sizes.kind.rule.floor == 0
    found, expected = (each.scorer(frames, gains, is_rectified=is_rectified) for each in (kernels, reference))
    return found(x)[rows, : sizes.num_blocks], expected(x[rows])


def _decode(kernels: Kernels, reference: Kernels, sizes: Sizes, tokens: int) -> tuple[Any, Any]:
    frames = noise(0, *sizes.frames_shape)
    gain = 1 + noise(1, sizes.num_blocks) / 2
    x = noise(2, tokens, sizes.width)
    # Each token's blocks differ. About half of its slots are empty, as on a shard.
    firsts = np.random.default_rng(0).integers(2 * sizes.num_blocks, size=(tokens, 1))
    spread = (firsts + np.arange(sizes.k) * (2 * sizes.num_blocks // sizes.k)) % (2 * sizes.num_blocks)
    blocks = np.sort(np.minimum(spread, sizes.num_blocks))

    def with_gradients(kernels: Kernels, frames: Array, gain: Array, blocks: np.ndarray) -> tuple[Array, Array, Array]:
        reconstruct = functools.partial(kernels.reconstruct, blocks=jnp.array(blocks), x=x)
        output, backward = jax.vjp(reconstruct, frames, gain)
        of_frames, of_gain = backward(x[::-1])
        return output, of_frames, of_gain

    rows = sampled_rows(tokens)
    some = sampled_rows(sizes.num_blocks)
    output, of_frames, of_gain = with_gradients(kernels, frames, gain, blocks)
    # A block's gradient does not depend on the others, so the reference is given the sampled blocks alone.
    among_some = np.where(np.isin(blocks, some), np.searchsorted(some, blocks), len(some))
    _, *expected_gradients = with_gradients(reference, frames[some], gain[some], among_some)
    expected_output = reference.reconstruct(frames, gain, jnp.array(blocks[rows]), x[rows])
    return (output[rows], of_frames[some], of_gain[some]), (expected_output, *expected_gradients)
