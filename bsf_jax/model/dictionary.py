"""The Grassmannian dictionary, sharded by block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.kernels.tiling import largest_tile
from bsf_jax.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, REPLICATED, on_each_shard
from bsf_jax.model import grassmann
from bsf_jax.model.selection import Growth, select

_PIECES = 16


class Output(NamedTuple):
    reconstruction: Float[Array, "B d"]
    blocks: Int[Array, "B k"]  # strongest first
    energies: Float[Array, "B k"]  # the squared norms of their codes


class GrassmannianDictionary(nnx.Module):
    """Projects normalised tokens onto every block's subspace, and adds up the k strongest projections."""

    def __init__(self, sizes: Sizes, gain: str, mesh: Mesh, kernels: Kernels, *, rngs: nnx.Rngs):
        self.k, self.gain_kind, self.mesh, self.kernels = sizes.k, gain, mesh, kernels
        self.frames = nnx.Param(random_frames(rngs.params(), sizes, mesh))
        self.log_gain = nnx.Param(jnp.zeros(sizes.num_blocks))

    @property
    def gain(self) -> Float[Array, " G"]:
        log_gain = self.log_gain[...]
        if self.gain_kind == "none":
            return jnp.ones_like(log_gain)
        return jnp.exp(jnp.full_like(log_gain, log_gain.mean()) if self.gain_kind == "shared" else log_gain)

    def __call__(self, x: Float[Array, "B d"], growth: Growth = Growth()) -> Output:  # noqa: B008
        return over_shards(self._on_shard, self.mesh, (self.frames[...], self.gain), x, growth)

    def terms(self) -> dict[str, Array]:
        """Those of its equations."""
        return {"frames": self.frames[...], "gain": self.gain}

    def _on_shard(self, terms: tuple[Array, Array], x: Float[Array, "B d"], growth: Growth) -> Output:
        frames, gain = terms
        encode = self.kernels.encoder(*jax.lax.stop_gradient((frames, growth.row_gains(gain, frames.shape[1]))))
        blocks, energies, mine = select(self.kernels, self.mesh, encode, frames.shape, x, self.k)
        mine = jnp.sort(jnp.where(jnp.arange(self.k) < growth.active, mine, len(frames)))
        return Output(self.kernels.reconstruct(frames, gain, mine, x)[None], blocks, energies)


def random_frames(key: PRNGKeyArray, sizes: Sizes, mesh: Mesh) -> Float[Array, "G b d"]:
    return sharded_spans(jax.random.normal(key, sizes[:3]), mesh)


def sharded_spans(rows: Float[Array, "G b d"], mesh: Mesh) -> Float[Array, "G b d"]:
    """In place and a piece at a time. All at once, it would take more memory than a step does."""

    def on_shard(rows: Array) -> Array:
        size = largest_tile(len(rows), len(rows) // _PIECES)

        def one_piece(index: Array, rows: Array) -> Array:
            spans = grassmann.span(jax.lax.dynamic_slice_in_dim(rows, index * size, size))
            return jax.lax.dynamic_update_slice_in_dim(rows, spans, index * size, 0)

        return jax.lax.fori_loop(0, len(rows) // size, one_piece, rows)

    return on_each_shard(on_shard, mesh, BY_BLOCK, BY_BLOCK)(rows)


def over_shards(on_shard: Callable[..., Output], mesh: Mesh, terms: Any, x: Array, growth: Growth) -> Output:
    """Each shard gives its part of the reconstruction. They are summed outside, where the sum's transpose is free."""
    out_specs = Output(PartitionSpec(MODEL, DATA), BY_TOKEN, BY_TOKEN)  # type: ignore[arg-type]
    parts, blocks, energies = on_each_shard(on_shard, mesh, (BY_BLOCK, BY_TOKEN, REPLICATED), out_specs)(
        terms, x, growth
    )
    return Output(parts.sum(0), blocks, energies)
