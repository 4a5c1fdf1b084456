"""The operations from which every dictionary is built, spread over the mesh.

Each takes and returns whole arrays, so the dictionaries know nothing of shards. Inside, a device sees only its own
blocks and its own tokens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from bsf_jax.codes import Codes
from bsf_jax.devices.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, on_each_shard
from bsf_jax.kernels.choice import Kernels
from bsf_jax.kernels.matmul import matmul
from bsf_jax.kernels.reconstruct import sparse
from bsf_jax.model.selection import Ranking


@dataclasses.dataclass(frozen=True)
class Operations:
    """Runs a dictionary's heavy operations on a mesh, with the given kernels. A block of -1 is an empty slot."""

    mesh: Mesh
    kernels: Kernels

    def best_blocks(
        self, x: Float[Array, "B d"], ranking: Ranking, count: int
    ) -> tuple[Int[Array, "B count"], Float[Array, "B count"]]:
        """Returns each token's `count` best blocks and their energies, which may come from 16-bit numbers."""
        if not ranking.has_kernel:
            return jax.lax.stop_gradient(_best_blocks_plainly(x, ranking, count))
        is_rectified = ranking.rule.floor == 0

        def on_shard(terms: tuple[Any, ...], x: Array) -> tuple[Array, Array]:
            rows, weights, bias = terms
            blocks, energies = self.kernels.best_blocks(rows, weights, bias, is_rectified, x, min(count, len(rows)))
            if self.mesh.shape[MODEL] == 1:
                return blocks, energies
            # Candidates arrive in the order of their shards, so ties still go to the lower id.
            blocks = jax.lax.all_gather(blocks + self._first_block(len(rows)), MODEL, axis=1, tiled=True)
            energies = jax.lax.all_gather(energies, MODEL, axis=1, tiled=True)
            best = self.kernels.top_k(energies, count)
            return jnp.take_along_axis(blocks, best, axis=1), jnp.take_along_axis(energies, best, axis=1)

        arguments = jax.lax.stop_gradient(((ranking.rows, ranking.kernel_weights, ranking.bias), x))
        return on_each_shard(on_shard, self.mesh, (BY_BLOCK, BY_TOKEN), BY_TOKEN)(*arguments)

    def project(
        self, rows: Float[Array, "G b d"], blocks: Int[Array, "B k"], x: Float[Array, "B d"]
    ) -> Float[Array, "B k b"]:
        """Returns rows_g x for each of a token's blocks, in float32."""
        on_shard = functools.partial(sparse.project, self.kernels.plain_sparse_ops, jnp.float32)
        return self.sum_over_shards(on_shard, (rows,), blocks, x)

    def combine(self, frames: Float[Array, "G b d"], codes: Codes) -> Float[Array, "B d"]:
        """Returns the sum of D_g^T z_g over each token's blocks, in float32."""

        def on_shard(frames: Array, blocks: Array, coordinates: Array) -> Array:
            own_coordinates = coordinates * (blocks < len(frames))[..., None]
            return sparse.combine(self.kernels.plain_sparse_ops, jnp.float32, frames, blocks, own_coordinates)

        return self.sum_over_shards(on_shard, (frames,), codes.blocks, codes.coordinates)

    def _first_block(self, blocks_per_shard: int) -> Int[Array, ""] | int:
        """Inside a shard, returns the id of its first block."""
        return jax.lax.axis_index(MODEL) * blocks_per_shard if self.mesh.shape[MODEL] > 1 else 0

    def own_blocks(self, blocks: Int[Array, "B k"], blocks_per_shard: int) -> Int[Array, "B k"]:
        """Inside a shard, returns each block's place in it. Any other slot gets `blocks_per_shard`, which is empty."""
        places = blocks - self._first_block(blocks_per_shard)
        return jnp.where((places >= 0) & (places < blocks_per_shard), places, blocks_per_shard)

    def sum_over_shards(
        self, function: Callable[..., Array], by_block: tuple[Array, ...], blocks: Int[Array, "B k"], *by_token: Any
    ) -> Array:
        """Calls a kernel as `function(*by_block, own_blocks, *by_token)` on each shard, and adds up the results."""

        def on_shard(by_block: tuple[Array, ...], blocks: Array, by_token: tuple[Array, ...]) -> Array:
            return function(*by_block, self.own_blocks(blocks, len(by_block[0])), *by_token)[None]

        sharded = on_each_shard(on_shard, self.mesh, (BY_BLOCK, BY_TOKEN, BY_TOKEN), PartitionSpec(MODEL, DATA))
        # The sum is taken outside the shards, where its gradient needs no communication.
        return sharded(by_block, blocks, by_token).sum(0)


def _best_blocks_plainly(
    x: Float[Array, "B d"], ranking: Ranking, count: int
) -> tuple[Int[Array, "B count"], Float[Array, "B count"]]:
    """Ranks by any rule. It holds every block's code for every token at once, and leaves the sharding to XLA."""
    values = matmul(x, ranking.rows.reshape(-1, x.shape[1]).T).reshape(len(x), *ranking.rows.shape[:2])
    codes = ranking.gain[:, None] * (values if ranking.bias is None else values + ranking.bias)
    energies, blocks = jax.lax.top_k(ranking.energies(codes, jnp.arange(len(ranking.rows))[None]), count)
    return blocks, energies
