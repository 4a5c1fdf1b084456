"""What the steps before a review tell of each block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.kernels.matmul import matmul
from bsf_jax.kernels.reconstruct.xla import accumulate, project
from bsf_jax.kernels.tiling import largest_tile
from bsf_jax.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, on_each_shard
from bsf_jax.model import grassmann

_SCOUT_MEMORY = 0.9  # for each step
_COMPARED_AT_ONCE = 512


class Evidence(NamedTuple):
    """Sums over the tokens for which the block was active. z is its projection, and r the residual."""

    uses: Float[Any, " G"]
    noise: Float[Any, " G"]  # |r|^2 / d
    worth: Float[Any, "G b b"]  # a . worth . a is the error that losing direction a would add
    spread: Float[Any, "G b b"]  # z z^T
    pairs: Float[Any, "G t t"]  # the outer product of z z^T's upper triangle with itself, over |z|^2
    scout_worth: Float[Any, " G"]  # the residual's energy along the scout
    scout: Float[Any, "G 1 d"]  # follows the residual's leading direction outside the block, by power iteration

    def cleared(self) -> "Evidence":
        return jax.tree.map(jnp.zeros_like, self)._replace(scout=self.scout)


def no_evidence(frames: Float[Array, "G b d"]) -> Evidence:
    num_blocks, size, _ = frames.shape
    shapes = (), (), (size, size), (size, size), (size * (size + 1) // 2,) * 2, ()
    return Evidence(*(jnp.zeros((num_blocks, *shape)) for shape in shapes), frames[:, -1:])  # type: ignore[call-arg]


def observe(
    mesh: Mesh,
    evidence: Evidence,
    frames: Float[Array, "G b d"],
    gain: Float[Array, " G"],
    blocks: Int[Array, "B k"],
    is_active: Bool[Array, "B k"],
    x: Float[Array, "B d"],
    residuals: Float[Array, "B d"],
) -> Evidence:
    def on_shard(terms: tuple[Array, ...], batch: tuple[Array, ...]) -> Evidence:
        (frames, gain, scout), (blocks, x, residuals) = terms, batch
        first = jax.lax.axis_index(MODEL) * len(frames) if mesh.size > 1 else 0
        sums = _sums(frames, gain, scout, blocks - first, x, residuals)
        return jax.lax.psum(sums, DATA) if mesh.shape[DATA] > 1 else sums

    batch = jnp.where(is_active, blocks, -1), x, residuals
    sums = on_each_shard(on_shard, mesh, (BY_BLOCK, BY_TOKEN), BY_BLOCK)((frames, gain, evidence.scout), batch)
    return jax.tree.map(jnp.add, evidence._replace(scout=_SCOUT_MEMORY * evidence.scout), sums)


def unit_scouts(frames: Float[Array, "G b d"], scout: Float[Array, "G 1 d"]) -> Float[Array, "G 1 d"]:
    outside = grassmann.tangent(frames, scout)
    return outside * jax.lax.rsqrt((outside**2).sum(-1, keepdims=True) + 1e-30)


def nearest_others(frames: Float[Array, "G b d"], dtype: str) -> tuple[Int[Array, " G"], Float[Array, "G b b"]]:
    """For each block, the other that holds most of its first row, and the cosines between their rows."""
    num_blocks, size, width = frames.shape
    columns = frames.reshape(-1, width).T.astype(dtype)

    def compare(ids: Int[Array, " n"]) -> tuple[Array, Array]:
        rows = frames[ids]
        held = (matmul(rows[:, 0], columns, dtype).reshape(len(ids), num_blocks, size) ** 2).sum(-1)
        others = jnp.where(ids[:, None] == jnp.arange(num_blocks), -1, held).argmax(1)
        return others, matmul(rows, frames[others].mT)

    others, cosines = jax.lax.map(
        compare, jnp.arange(num_blocks).reshape(-1, largest_tile(num_blocks, _COMPARED_AT_ONCE))
    )
    return others.ravel(), cosines.reshape(num_blocks, size, size)


def _sums(frames: Array, gain: Array, scout: Array, blocks: Array, x: Array, residuals: Array) -> Evidence:
    share, size, _ = frames.shape
    mine = jnp.where((blocks >= 0) & (blocks < share), blocks, share)

    def total(values: Array) -> Array:
        return jnp.zeros((share, *values.shape[2:])).at[mine].add(values, mode="drop")

    z = project(frames, mine, x)
    u, along = jnp.split(project(jnp.concatenate([frames, unit_scouts(frames, scout)], 1), mine, residuals), [size], -1)
    outer, crossed = z[..., None] * z[..., None, :], total(z[..., None] * u[..., None, :])
    flat = outer[..., *np.triu_indices(size)] * jax.lax.rsqrt((z**2).sum(-1, keepdims=True) + 1e-30)
    flat = flat.reshape(mine.size, -1)  # each use as a token, so that the outer products are never all there at once
    spread, gains = total(outer), gain[:, None, None]
    return Evidence(
        uses=total(jnp.ones(mine.shape)),
        noise=total(jnp.broadcast_to((residuals**2).mean(-1, keepdims=True), mine.shape)),
        worth=gains**2 * spread + gains * (crossed + crossed.mT),
        spread=spread,
        pairs=accumulate(share, mine.reshape(-1, 1), [(flat[:, None], flat)]),
        scout_worth=total(along[..., 0] ** 2),
        scout=accumulate(share, mine, [(along, residuals)]),
    )
