"""The sparse operations in plain JAX, shaped for XLA:CPU, where gathered frames must stay in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.matmul import matmul
from bsf_jax.kernels.reconstruct.sparse import Term
from bsf_jax.kernels.tiling import largest_tile

_CACHED_FLOATS = 2**20
_ACCELERATOR_FLOATS = 2**24
_FUSED_ROWS = 64


def project(frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], x: Float[Array, "B d"]) -> Float[Array, "B k b"]:
    """Returns D_g x for each slot, and zeros for an empty one."""

    def one_token(token: tuple[Array, Array]) -> Array:
        return matmul(frames.at[token[0]].get(mode="clip"), token[1], frames.dtype)

    def loop(tokens: int) -> Array:
        return jax.lax.map(one_token, (blocks, x), batch_size=tokens)

    return jnp.where((blocks < len(frames))[..., None], _in_chunks(loop, blocks.shape[1] * frames[0].size), 0)


def combine(
    frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], codes: Float[Array, "B k b"]
) -> Float[Array, "B d"]:
    """Returns the sum of D_g^T code over each token's slots. An empty slot must have a code of zeros.

    It is spelt out row by row, so that the gathers fuse into the sum. An einsum is ten times slower.
    """
    num_blocks, size, width = frames.shape
    tokens, k = blocks.shape
    directions = frames.reshape(-1, width)
    rows = jnp.minimum(blocks, num_blocks - 1)[..., None] * size + jnp.arange(size)

    def add(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        for row, code in zip(*group, strict=True):
            total += code[:, None] * directions.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return total, None

    # At least two groups: XLA would unroll a loop of one, and repeat its gathers in everything that reads the sum.
    fused = largest_tile(k * size, min(_FUSED_ROWS, max(1, k * size // 2)))
    groups = tuple(a.reshape(tokens, -1, fused).transpose(1, 2, 0) for a in (rows, codes))
    return jax.lax.scan(add, jnp.zeros((tokens, width)), groups)[0]


def accumulate(num_blocks: int, blocks: Int[Array, "B k"], terms: list[Term]) -> Float[Array, "G b d"]:
    """Returns for each block the sum of code vector^T, over the slots that hold it and over the terms."""
    tokens, k, size = terms[0][0].shape
    width = terms[0][1].shape[1]

    def add(total: Array, chunk: tuple[Array, list[Term]]) -> tuple[Array, None]:
        products = sum(codes[..., None] * vectors[:, None, None] for codes, vectors in chunk[1])
        return total.at[chunk[0]].add(products, mode="drop"), None

    def loop(at_most: int) -> Array:
        chunks = jax.tree.map(lambda a: a.reshape(-1, largest_tile(tokens, at_most), *a.shape[1:]), (blocks, terms))
        return jax.lax.scan(add, jnp.zeros((num_blocks, size, width)), chunks)[0]

    return _in_chunks(loop, k * size * width)


def _in_chunks(loop: Callable[[int], Array], floats_per_token: int) -> Array:
    """Tells `loop` how many tokens to take at once. On an accelerator, each turn costs kernel launches."""
    return jax.lax.platform_dependent(
        cpu=lambda: loop(max(1, _CACHED_FLOATS // floats_per_token)),
        default=lambda: loop(max(1, _ACCELERATOR_FLOATS // floats_per_token)),
    )
