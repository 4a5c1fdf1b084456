"""What the steps before a review tell of each block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bsf_jax.devices.mesh import BY_BLOCK, BY_TOKEN, DATA, on_each_shard
from bsf_jax.kernels.reconstruct.xla import accumulate, project
from bsf_jax.model import geometry
from bsf_jax.model.operations import Operations
from bsf_jax.training.callback import Observation

_CANDIDATE_MEMORY = 0.9  # the share of a candidate row that is kept at each step


class Evidence(NamedTuple):
    """Sums over the tokens for which a block was active. z is a token's projection on the block, and r its error.

    A block's candidate row is the row that it would gain if it grew. By power iteration, it follows the error's
    leading direction outside the block.
    """

    uses: Float[Any, " G"]
    noise: Float[Any, " G"]  # |r|^2 / d
    worth: Float[Any, "G b b"]  # a . worth . a is the error that losing direction a would add
    spread: Float[Any, "G b b"]  # z z^T
    pairs: Float[Any, "G t t"]  # the outer product of z z^T's upper triangle with itself, over |z|^2
    candidate_worth: Float[Any, " G"]  # the error's energy along the candidate row
    candidate_row: Float[Any, "G 1 d"]


def no_evidence(frames_shape: tuple[int, ...], key: PRNGKeyArray) -> Evidence:
    """Returns sums of zero. Each candidate row starts as faint noise."""
    num_blocks, size, width = frames_shape
    triangle = size * (size + 1) // 2
    return Evidence(
        uses=jnp.zeros(num_blocks),
        noise=jnp.zeros(num_blocks),
        worth=jnp.zeros((num_blocks, size, size)),
        spread=jnp.zeros((num_blocks, size, size)),
        pairs=jnp.zeros((num_blocks, triangle, triangle)),
        candidate_worth=jnp.zeros(num_blocks),
        candidate_row=1e-3 * jax.random.normal(key, (num_blocks, 1, width)),
    )


def observe(
    operations: Operations,
    evidence: Evidence,
    frames: Float[Array, "G b d"],
    gain: Float[Array, " G"],
    observation: Observation,
) -> Evidence:
    """Returns the evidence with one more batch added."""
    mesh = operations.mesh

    def on_shard(frames: Array, gain: Array, candidate_row: Array, observation: Observation) -> Evidence:
        own = observation._replace(blocks=operations.own_blocks(observation.blocks, len(frames)))
        sums = _sums(frames, gain, candidate_row, own)
        return jax.lax.psum(sums, DATA) if mesh.shape[DATA] > 1 else sums

    sharded = on_each_shard(on_shard, mesh, (BY_BLOCK, BY_BLOCK, BY_BLOCK, BY_TOKEN), BY_BLOCK)
    sums = sharded(frames, gain, evidence.candidate_row, observation)
    return jax.tree.map(jnp.add, evidence._replace(candidate_row=_CANDIDATE_MEMORY * evidence.candidate_row), sums)


def unit_candidates(frames: Float[Array, "G b d"], candidate_row: Float[Array, "G 1 d"]) -> Float[Array, "G 1 d"]:
    """Returns each candidate row's part outside its block, at unit length."""
    outside = geometry.tangent(frames, candidate_row)
    return outside * jax.lax.rsqrt((outside**2).sum(-1, keepdims=True) + 1e-30)


def _sums(frames: Array, gain: Array, candidate_row: Array, observation: Observation) -> Evidence:
    """Returns one batch's evidence for one shard. In the observation's blocks, `len(frames)` is an empty slot."""
    num_blocks, size, _ = frames.shape
    x, blocks, errors = observation

    def by_block(values: Float[Array, "B k ..."]) -> Array:
        return jnp.zeros((num_blocks, *values.shape[2:])).at[blocks].add(values, mode="drop")

    z = project(frames, blocks, x)
    with_candidates = jnp.concatenate([frames, unit_candidates(frames, candidate_row)], 1)
    inside, along_candidate = jnp.split(project(with_candidates, blocks, errors), [size], -1)
    outer = z[..., None] * z[..., None, :]
    spread = by_block(outer)
    crossed = by_block(z[..., None] * inside[..., None, :])
    gains = gain[:, None, None]
    triangles = outer[..., *np.triu_indices(size)] * jax.lax.rsqrt((z**2).sum(-1, keepdims=True) + 1e-30)
    # Each use is treated as a token of its own, so that the outer products are never all in memory at once.
    triangles = triangles.reshape(blocks.size, -1)
    return Evidence(
        uses=by_block(jnp.ones(blocks.shape)),
        noise=by_block(jnp.broadcast_to((errors**2).mean(-1, keepdims=True), blocks.shape)),
        worth=gains**2 * spread + gains * (crossed + crossed.mT),
        spread=spread,
        pairs=accumulate(num_blocks, blocks.reshape(-1, 1), [(triangles[:, None], triangles)]),
        candidate_worth=by_block(along_candidate[..., 0] ** 2),
        candidate_row=accumulate(num_blocks, blocks, [(along_candidate, errors)]),
    )
