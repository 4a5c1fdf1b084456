"""The encoder matmul, the energies and the top k in one pass on a CPU. No code or energy ever leaves the cache.

Each row and each token is scaled to one length, and rounded to 16-bit integers. No inner product can then overflow,
and each is right to about 1e-5 of the product of the two lengths.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.cpu.best_lists import WITHOUT_SIGN, empty_lists, insert, read_lists
from bsf_jax.kernels.cpu.calls import call_on_all_cores, inside_kernels, kernel
from bsf_jax.kernels.cpu.int16_tile import TILE_ROWS, TILE_TOKENS, multiply_tile
from bsf_jax.kernels.cpu.vectors import dot, fill_with_zeros

_LENGTH = 32_000
_GROUP_ROWS = 96  # every token meets these rows before the next are rounded
_BAND_TILES = 128 // TILE_TOKENS  # the tiles of tokens whose codes are squared and ranked together


def best_blocks(
    rows: Float[Array, "G b d"],
    gains: Float[Array, "G r"],
    bias: Float[Array, "G b"] | None,
    is_rectified: bool,
    x: Float[Array, "B d"],
    k: int,
) -> tuple[Int[Array, "B k"], Float[Array, "B k"]]:
    """Returns each token's k blocks of largest energy, and their energies. Only a block's first r rows count.

    The largest comes first. NaN ranks above inf, and ties go to the lower id.
    """
    outputs = jax.ShapeDtypeStruct((len(x), k), jnp.int32), jax.ShapeDtypeStruct((len(x), k), jnp.int32)
    inputs = rows, gains, jnp.zeros_like(gains) if bias is None else bias, x
    lowest_code = np.float32(0 if is_rectified else -np.inf)
    blocks, bits = call_on_all_cores(_rank, len(x), x.size * gains.size // 4, outputs, inputs, (lowest_code,))
    return blocks, jax.lax.bitcast_convert_type(bits, jnp.float32)


@kernel
def _rank(
    start: int,
    stop: int,
    best: Int[np.ndarray, "B k"],
    best_bits: Int[np.ndarray, "B k"],
    rows: Float[np.ndarray, "G b d"],
    gains: Float[np.ndarray, "G r"],
    bias: Float[np.ndarray, "G b"],
    x: Float[np.ndarray, "B d"],
    lowest_code: np.float32,
) -> None:
    """Fills in the best blocks of some tokens, and the bits of their energies, which sort as the energies do."""
    num_blocks, size = gains.shape
    tiles, token_units = _round_tokens(x[start:stop])
    group = TILE_ROWS * max(1, _GROUP_ROWS // (size * TILE_ROWS))  # so many blocks fill whole tiles
    rounded = np.zeros((group * size, tiles.shape[1]), np.int32)
    row_units = np.zeros(group * size, np.float32)
    sums = np.zeros((group * size, _BAND_TILES * TILE_TOKENS), np.int32)
    energies = np.zeros(sums.shape[1], np.float32)
    bits = energies.view(np.int32)
    winners = np.zeros(sums.shape[1], np.int32)
    to_beat = np.full(stop - start, -1, np.int32)
    lists = empty_lists(stop - start, best.shape[1])

    for first_block in range(0, num_blocks, group):
        count = min(group, num_blocks - first_block)
        for place in range(count * size):
            row_units[place] = _round(rows[first_block + place // size, place % size], rounded[place])

        for first_tile in range(0, len(tiles), _BAND_TILES):
            for tile in range(min(_BAND_TILES, len(tiles) - first_tile)):
                for place in range(0, count * size, TILE_ROWS):
                    multiply_tile(rounded[place:], tiles[first_tile + tile], sums[place:], tile)

            first = first_tile * TILE_TOKENS
            units = token_units[first : first + len(energies)]
            bars = to_beat[first : first + len(energies)]
            for block in range(first_block, first_block + count):
                fill_with_zeros(energies)
                for row in range(size):
                    place = (block - first_block) * size + row
                    terms = row_units[place], bias[block, row], gains[block, row]
                    _add_squares(energies, sums[place], units, *terms, lowest_code)
                for winner in range(_find_winners(winners, bits, bars)):
                    lane = winners[winner]
                    bars[lane] = insert(lists, first + lane, block, bits[lane])
    read_lists(lists, best[start:stop], best_bits[start:stop])


@inside_kernels
def _add_squares(
    energies: Float[np.ndarray, " band"],
    sums: Int[np.ndarray, " band"],
    token_units: Float[np.ndarray, " n"],
    row_unit: np.float32,
    bias: np.float32,
    gain: np.float32,
    lowest_code: np.float32,
) -> None:
    for lane in range(len(token_units)):
        code = np.float32(sums[lane]) * row_unit * token_units[lane] + bias
        scaled = gain * (lowest_code if code < lowest_code else code)
        energies[lane] += scaled * scaled


@inside_kernels
def _round_tokens(x: Float[np.ndarray, "n d"]) -> tuple[Int[np.ndarray, "tiles d/2 tile"], Float[np.ndarray, " n"]]:
    """Returns the rounded tokens as `multiply_tile` takes them, and their units."""
    pairs = (x.shape[1] + 1) // 2
    tiles = np.zeros(((len(x) + TILE_TOKENS - 1) // TILE_TOKENS, pairs, TILE_TOKENS), np.int32)
    units = np.zeros(len(x), np.float32)
    rounded = np.zeros(pairs, np.int32)
    for token in range(len(x)):
        units[token] = _round(x[token], rounded)
        for pair in range(pairs):
            tiles[token // TILE_TOKENS, pair, token % TILE_TOKENS] = rounded[pair]
    return tiles, units


@inside_kernels
def _round(vector: Float[np.ndarray, " d"], pairs: Int[np.ndarray, " d/2"]) -> np.float32:
    """Rounds a vector into pairs of int16. Returns their unit: what they must be multiplied by to give the vector."""
    unit = np.sqrt(dot(vector, vector)) / np.float32(_LENGTH)
    scale = np.float32(1) / unit if unit > 0 else np.float32(0)
    rounded = pairs.view(np.int16)
    for i in range(len(vector)):
        rounded[i] = np.int32(np.rint(vector[i] * scale))
    return unit


@inside_kernels
def _find_winners(
    winners: Int[np.ndarray, " band"], bits: Int[np.ndarray, " band"], bars: Int[np.ndarray, " n"]
) -> int:
    """Lists the tokens whose energy is over their bar, and returns their number. A branch would be mispredicted."""
    count = np.uint64(0)
    for lane in range(len(bars)):
        winners[count] = lane
        count += np.uint64((bits[lane] & WITHOUT_SIGN) > bars[lane])
    return int(count)
