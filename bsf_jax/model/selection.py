"""Chooses each token's strongest blocks across the shards. Here G and B are one device's share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.choice import Kernels
from bsf_jax.kernels.tiling import pad_to_multiple
from bsf_jax.kinds import Kind
from bsf_jax.mesh import MODEL


class Growth(NamedTuple):
    """How much of the dictionary takes part, early in training. The defaults are all of it."""

    later_rows: Float[Array, ""] | float = 1.0  # the weight, in selection, of a block's rows after its first
    active: Int[Array, ""] | int = 2**30  # how many of the k strongest blocks are added up

    def row_gains(self, gain: Float[Array, " G"], size: int) -> Float[Array, "G b"]:
        return gain[:, None] * jnp.where(jnp.arange(size) == 0, 1, self.later_rows)


class Selection(NamedTuple):
    blocks: Int[Array, "B k"]  # strongest first
    energies: Float[Array, "B k"]
    mine: Int[Array, "B k"]  # their places in this shard, or its G for those of another


def select(
    kernels: Kernels,
    mesh: Mesh,
    encode: Callable[[Array], Array],
    shape: tuple[int, ...],
    x: Float[Array, "B d"],
    k: int,
) -> Selection:
    """`encode` gives the energies of this shard's blocks, whose frames have `shape`."""
    share, first = shape[0], jnp.int32(0)
    blocks, energies = _select_locally(kernels, encode, share * shape[1], jax.lax.stop_gradient(x), min(k, share))
    if mesh.shape[MODEL] > 1:
        first = jax.lax.axis_index(MODEL) * share
        # Candidates arrive in the order of their shards, so ties still go to the lower id.
        blocks, energies = (jax.lax.all_gather(a, MODEL, axis=1, tiled=True) for a in (first + blocks, energies))
        best = kernels.top_k(energies, k)
        blocks, energies = (jnp.take_along_axis(a, best, axis=1) for a in (blocks, energies))
    return Selection(blocks, energies, jnp.where((blocks >= first) & (blocks < first + share), blocks - first, share))


def least_energy(kind: Kind) -> float:
    """A selected block is active above this. A thresholded block's energy is in units of its threshold."""
    return 1.0 if kind.is_thresholded else 0.0 if kind.is_rectified else -1.0


def _select_locally(
    kernels: Kernels, encode: Callable[[Array], Array], latents: int, x: Float[Array, "B d"], k: int
) -> tuple[Int[Array, "B k"], Float[Array, "B k"]]:
    def strongest(tokens: Array) -> tuple[Array, Array]:
        energies = encode(tokens)
        blocks = kernels.top_k(energies, k)
        return blocks, jnp.take_along_axis(energies, blocks, axis=1)

    pieces = -(-len(x) // kernels.selection_tokens(len(x), latents))
    if pieces == 1:
        return strongest(x)
    blocks, energies = jax.lax.map(strongest, pad_to_multiple(x, 0, pieces).reshape(pieces, -1, x.shape[1]))
    return blocks.reshape(-1, k)[: len(x)], energies.reshape(-1, k)[: len(x)]
