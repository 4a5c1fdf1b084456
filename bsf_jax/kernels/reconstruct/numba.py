"""The sparse operations for a CPU. Each goes through the slots block by block, so it reads a frame only once."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.cpu.calls import call_on_all_cores, inside_kernels, kernel
from bsf_jax.kernels.cpu.vectors import add_rows, dot, fill_with_zeros
from bsf_jax.kernels.reconstruct.sparse import Term

_TOKENS_IN_CACHE = 4


def project(frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], x: Float[Array, "B d"]) -> Float[Array, "B k b"]:
    """Returns D_g x for each slot, and zeros for an empty one."""
    codes = jax.ShapeDtypeStruct((*blocks.shape, frames.shape[1]), jnp.float32)
    return call_on_all_cores(_project, len(x), blocks.size * frames[0].size, (codes,), (frames, blocks, x))[0]


def combine(
    frames: Float[Array, "G b d"], blocks: Int[Array, "B k"], codes: Float[Array, "B k b"]
) -> Float[Array, "B d"]:
    """Returns the sum of D_g^T code over each token's slots."""
    totals = jax.ShapeDtypeStruct((len(blocks), frames.shape[2]), jnp.float32)
    work = blocks.size * frames[0].size
    return call_on_all_cores(_combine, len(blocks), work, (totals,), (frames, blocks, codes))[0]


def accumulate(num_blocks: int, blocks: Int[Array, "B k"], terms: list[Term]) -> Float[Array, "G b d"]:
    """Returns for each block the sum of code vector^T, over the slots that hold it and over the terms."""
    codes, vectors = zip(*terms, strict=True)
    totals = jax.ShapeDtypeStruct((num_blocks, codes[0].shape[2], vectors[0].shape[1]), jnp.float32)
    work = len(terms) * codes[0].size * totals.shape[2] + totals.size
    return call_on_all_cores(_accumulate, num_blocks, work, (totals,), (blocks, codes, vectors))[0]


@kernel
def _project(
    start: int,
    stop: int,
    codes: Float[np.ndarray, "B k b"],
    frames: Float[np.ndarray, "G b d"],
    blocks: Int[np.ndarray, "B k"],
    x: Float[np.ndarray, "B d"],
) -> None:
    tokens, slots, _ = _sort_by_block(blocks, start, stop, len(frames))
    for pair in range(len(tokens)):
        token = tokens[pair]
        block = blocks[token, slots[pair]]
        for row in range(frames.shape[1]):
            codes[token, slots[pair], row] = dot(frames[block, row], x[token]) if block < len(frames) else 0


@kernel
def _combine(
    start: int,
    stop: int,
    totals: Float[np.ndarray, "B d"],
    frames: Float[np.ndarray, "G b d"],
    blocks: Int[np.ndarray, "B k"],
    codes: Float[np.ndarray, "B k b"],
) -> None:
    for token in range(start, stop):
        fill_with_zeros(totals[token])
    tokens, slots, edges = _sort_by_block(blocks, start, stop, len(frames))
    all_rows = np.arange(frames.shape[1])
    for block in range(len(frames)):
        for pair in range(edges[block], edges[block + 1]):
            add_rows(totals[tokens[pair]], codes[tokens[pair], slots[pair]], frames[block], all_rows)


@kernel
def _accumulate(
    start: int,
    stop: int,
    totals: Float[np.ndarray, "G b d"],
    blocks: Int[np.ndarray, "B k"],
    codes: tuple[Float[np.ndarray, "B k b"], ...],
    vectors: tuple[Float[np.ndarray, "B d"], ...],
) -> None:
    tokens, slots, edges = _sort_by_block(blocks, 0, len(blocks), len(totals))
    weights = np.zeros(_TOKENS_IN_CACHE, np.float32)
    for block in range(start, stop):
        for row in range(totals.shape[1]):
            fill_with_zeros(totals[block, row])
        for term in range(len(codes)):
            for first in range(edges[block], edges[block + 1], _TOKENS_IN_CACHE):
                picks = tokens[first : min(first + _TOKENS_IN_CACHE, edges[block + 1])]
                for row in range(totals.shape[1]):
                    for place in range(len(picks)):
                        weights[place] = codes[term][picks[place], slots[first + place], row]
                    add_rows(totals[block, row], weights, vectors[term], picks)


@inside_kernels
def _sort_by_block(
    blocks: Int[np.ndarray, "B k"], start: int, stop: int, num_blocks: int
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"], Int[np.ndarray, " G+3"]]:
    """Sorts the (token, slot) pairs of some tokens by block, with the empty slots last. It is a counting sort.

    Returns the tokens, the slots, and the place at which each block's pairs begin.
    """
    edges = np.zeros(num_blocks + 3, np.int64)
    for token in range(start, stop):
        for slot in range(blocks.shape[1]):
            edges[blocks[token, slot] + 2] += 1
    for place in range(1, len(edges)):
        edges[place] += edges[place - 1]

    tokens = np.zeros(edges[-1], np.int64)
    slots = np.zeros(edges[-1], np.int64)
    next_places = edges[1:]  # each moves on to the end of its block, which is where the next block begins
    for token in range(start, stop):
        for slot in range(blocks.shape[1]):
            block = blocks[token, slot]
            tokens[next_places[block]] = token
            slots[next_places[block]] = slot
            next_places[block] += 1
    return tokens, slots, edges
