"""The sparse operations as Pallas Mosaic GPU kernels. Frames go from memory to registers, and are never gathered."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.reconstruct.sparse import Term
from bsf_jax.kernels.tiling import LANES, largest_tile, pad_to_multiple

_LIVE_FLOATS = 64 * LANES  # a quarter of a warpgroup's registers, so that several share a multiprocessor
_COMBINED_FLOATS = 4 * LANES  # so narrow a tile of the often used frames stays in L2


def project(
    frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], x: Float[Array, "B d"], interpret: Any = None
) -> Float[Array, "B k b"]:
    """Returns D_g x for each slot, and zeros for an empty one."""
    size = frames.shape[1]
    present = blocks < len(frames)
    frames = _whole_lanes(frames)
    x = _whole_lanes(x)
    tile = largest_tile(x.shape[1], _LIVE_FLOATS // 2, LANES)

    def body(frames_ref: Any, blocks_ref: Any, counts_ref: Any, x_ref: Any, parts_ref: Any) -> None:
        token, part, columns = _place(tile)
        vector = x_ref[token, columns].astype(jnp.float32)

        @pl.loop(0, counts_ref[token])
        def _(slot: Array) -> None:
            for row in range(size):
                direction = frames_ref[blocks_ref[token, slot], row, columns].astype(jnp.float32)
                parts_ref[part, token, slot, row] = jnp.sum(direction * vector)

    parts = x.shape[1] // tile
    launch = _kernel(body, (parts, *blocks.shape, size), (len(x), parts), interpret)
    return jnp.where(present[..., None], launch(frames, blocks, present.sum(-1), x).sum(0), 0)


def combine(
    frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], codes: Float[Array, "B k b"], interpret: Any = None
) -> Float[Array, "B d"]:
    """Returns the sum of D_g^T code over each token's slots."""
    num_blocks, size, width = frames.shape
    frames = _whole_lanes(frames)
    tile = largest_tile(frames.shape[2], _COMBINED_FLOATS, LANES)

    def body(frames_ref: Any, blocks_ref: Any, counts_ref: Any, codes_ref: Any, out_ref: Any) -> None:
        token, _, columns = _place(tile)

        def add(slot: Array, total: Array) -> Array:
            for row in range(size):
                direction = frames_ref[blocks_ref[token, slot], row, columns].astype(jnp.float32)
                total += codes_ref[token, slot, row] * direction
            return total

        out_ref[token, columns] = jax.lax.fori_loop(0, counts_ref[token], add, jnp.zeros(tile, jnp.float32))

    launch = _kernel(body, (len(blocks), frames.shape[2]), (len(blocks), frames.shape[2] // tile), interpret)
    return launch(frames, blocks, (blocks < num_blocks).sum(-1), codes)[:, :width]


def accumulate(
    num_blocks: int,
    blocks: Int[Array, "B k"],
    terms: list[Term],
    interpret: Any = None,
) -> Float[Array, "G b d"]:
    """Returns for each block the sum of code vector^T, over the slots that hold it and over the terms.

    Sorting the (token, block) pairs gives each block to one program. So there are no atomics, and sums repeat exactly.
    """
    codes = jnp.stack([codes for codes, _ in terms], 2)
    vectors = jnp.stack([vectors for _, vectors in terms], 1)
    _, k, _, size = codes.shape
    width = vectors.shape[2]
    vectors = _whole_lanes(vectors)
    tile = largest_tile(vectors.shape[2], _LIVE_FLOATS // (size + len(terms)), LANES)
    order = jnp.argsort(blocks.ravel(), stable=True)
    edges = jnp.searchsorted(blocks.ravel()[order], jnp.arange(num_blocks + 1), method="scan_unrolled")

    def body(edges_ref: Any, tokens_ref: Any, codes_ref: Any, vectors_ref: Any, out_ref: Any) -> None:
        block, _, columns = _place(tile)

        def add(pair: Array, totals: list[Array]) -> list[Array]:
            for term in range(len(terms)):
                vector = vectors_ref[tokens_ref[pair], term, columns].astype(jnp.float32)
                totals = [total + codes_ref[pair, term, row] * vector for row, total in enumerate(totals)]
            return totals

        totals = jax.lax.fori_loop(edges_ref[block], edges_ref[block + 1], add, [jnp.zeros(tile, jnp.float32)] * size)
        for row, total in enumerate(totals):
            out_ref[block, row, columns] = total

    launch = _kernel(body, (num_blocks, size, vectors.shape[2]), (num_blocks, vectors.shape[2] // tile), interpret)
    return launch(edges, order // k, codes.reshape(-1, len(terms), size)[order], vectors)[..., :width]


def _whole_lanes(array: Array) -> Array:
    return pad_to_multiple(array, -1, LANES)


def _kernel(body: Callable[..., None], shape: tuple[int, ...], grid: tuple[int, int], interpret: Any) -> Any:
    """A program for each item and tile of the width. Items vary fastest, so one tile of every row shares L2."""
    out = jax.ShapeDtypeStruct(shape, jnp.float32)
    return plgpu.kernel(body, out_type=out, grid=grid[::-1], grid_names=("tile", "item"), interpret=interpret)


def _place(tile: int) -> tuple[Array, Array, Any]:
    part = jax.lax.axis_index("tile")
    return jax.lax.axis_index("item"), part, pl.ds(part * tile, tile)
