"""The Grassmannian dictionary, sharded by block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.kernels.tiling import pad_to_multiple
from bsf_jax.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, REPLICATED, on_each_shard
from bsf_jax.model import grassmann


class Output(NamedTuple):
    reconstruction: Float[Array, "B d"]
    blocks: Int[Array, "B k"]  # strongest first
    energies: Float[Array, "B k"]  # the squared norms of their codes


class Growth(NamedTuple):
    """How much of the dictionary takes part, early in training. The defaults are all of it."""

    later_rows: Float[Array, ""] | float = 1.0  # the weight, in selection, of a block's rows after its first
    active: Int[Array, ""] | int = 2**30  # how many of the k strongest blocks are added up


class GrassmannianDictionary(nnx.Module):
    """Projects normalised tokens onto every block's subspace, and adds up the k strongest projections."""

    def __init__(self, sizes: Sizes, gain: str, mesh: Mesh, kernels: Kernels, *, rngs: nnx.Rngs):
        self.k, self.gain_kind, self.mesh, self.kernels = sizes.k, gain, mesh, kernels
        by_block = NamedSharding(mesh, BY_BLOCK)
        noise = jax.lax.with_sharding_constraint(jax.random.normal(rngs.params(), sizes[:3]), by_block)
        self.frames = nnx.Param(grassmann.span(noise))
        self.log_gain = nnx.Param(jax.lax.with_sharding_constraint(jnp.zeros(sizes.num_blocks), by_block))

    @property
    def gain(self) -> Float[Array, " G"]:
        log_gain = self.log_gain[...]
        if self.gain_kind == "none":
            return jnp.ones_like(log_gain)
        return jnp.exp(jnp.full_like(log_gain, log_gain.mean()) if self.gain_kind == "shared" else log_gain)

    def __call__(self, x: Float[Array, "B d"], growth: Growth = Growth()) -> Output:  # noqa: B008
        # The shards' parts are summed outside the shard_map, where the sum's transpose needs no communication.
        out_specs = Output(PartitionSpec(MODEL, DATA), BY_TOKEN, BY_TOKEN)  # type: ignore[arg-type]
        sharded = on_each_shard(self._on_shard, self.mesh, (BY_BLOCK, BY_BLOCK, BY_TOKEN, REPLICATED), out_specs)
        parts, blocks, energies = sharded(self.frames[...], self.gain, x, growth)
        return Output(parts.sum(0), blocks, energies)

    def _on_shard(
        self, frames: Float[Array, "G b d"], gain: Float[Array, " G"], x: Float[Array, "B d"], growth: Growth
    ) -> Output:
        """Here G and B are one device's share."""
        gains = gain[:, None] * jnp.where(jnp.arange(frames.shape[1]) == 0, 1, growth.later_rows)
        blocks, energies = self._select_locally(*jax.lax.stop_gradient((frames, gains, x)))
        first: Array | int = 0
        if self.mesh.shape[MODEL] > 1:
            first = jax.lax.axis_index(MODEL) * len(frames)
            # Candidates arrive in the order of their shards, so ties still go to the lower id.
            blocks, energies = (jax.lax.all_gather(a, MODEL, axis=1, tiled=True) for a in (first + blocks, energies))
            best = self.kernels.top_k(energies, self.k)
            blocks, energies = (jnp.take_along_axis(a, best, axis=1) for a in (blocks, energies))
        is_used = (blocks >= first) & (blocks < first + len(frames)) & (jnp.arange(self.k) < growth.active)
        mine = jnp.sort(jnp.where(is_used, blocks - first, len(frames)))
        return Output(self.kernels.reconstruct(frames, gain, mine, x)[None], blocks, energies)

    def _select_locally(
        self, frames: Float[Array, "G b d"], gains: Float[Array, "G b"], x: Float[Array, "B d"]
    ) -> tuple[Int[Array, "B k"], Float[Array, "B k"]]:
        encode, k = self.kernels.encoder(frames, gains), min(self.k, len(frames))

        def select(tokens: Array) -> tuple[Array, Array]:
            energies = encode(tokens)
            blocks = self.kernels.top_k(energies, k)
            return blocks, jnp.take_along_axis(energies, blocks, axis=1)

        pieces = -(-len(x) // self.kernels.selection_tokens(len(x), frames.shape[0] * frames.shape[1]))
        if pieces == 1:
            return select(x)
        blocks, energies = jax.lax.map(select, pad_to_multiple(x, 0, pieces).reshape(pieces, -1, x.shape[1]))
        return blocks.reshape(-1, k)[: len(x)], energies.reshape(-1, k)[: len(x)]
